#include "ops/precision/unpack.h"

#include <bit>

#include "ops/tensor.h"

namespace fulmen::ops {
namespace {

std::vector<TensorType> unpacked_type(const Args& args) {
  PackedMatrix matrix(args);
  DType dtype = args[PackedMatrix::kArguments].as<DType>();
  require(is_half(dtype) || dtype == DType::kF32);
  return {contiguous_type(dtype, matrix.codes.device(), {matrix.rows, matrix.depth})};
}

std::vector<TensorType> product_type(const Args& args) {
  const Value& x = args[PackedMatrix::kArguments].tensor();
  Shape sizes = x.sizes();
  sizes.back() = PackedMatrix(args).rows;
  return {contiguous_type(x.dtype(), x.device(), sizes)};
}

}  // namespace

// Kernels trust all that is checked here.
PackedMatrix::PackedMatrix(const Args& args)
    : codes(args[0].tensor()),
      scales(args[1].tensor()),
      factor(args[2].tensor_or_none()),
      packing{find_format(args[3].as<std::string>()), args[4].integer()},
      rows(codes.rank() == 2 ? Arg(codes.size(0)).integer() : 0),
      depth(args[5].integer()) {
  require(packing && rows > 0 && rows < (1 << 30) && depth > 0 && depth < (1 << 24));
  const NumberFormat& format = *packing.format;
  int64_t padded = steps_within(depth, kPackingUnit).value() * kPackingUnit;
  bool is_regular = packing.block >= kPackingUnit && std::has_single_bit(static_cast<uint64_t>(packing.block));
  require(format.block != 0 ? packing.block == format.block : is_regular || packing.block == padded);
  auto is_table = [&](const Value& x, DType dtype, const Shape& sizes) {
    return x.dtype() == dtype && x.device() == codes.device() && x.sizes() == sizes && is_contiguous(x.type());
  };
  require(is_table(codes, DType::kU8, {rows, padded * format.bits / 8}));
  require(is_table(scales, format.scale == NumberFormat::kFloat32 ? DType::kI32 : DType::kU8,
                   {rows, steps_within(padded, packing.block)}));
  require(format.scale == NumberFormat::kTwoLevel ? factor && is_table(factor, DType::kI32, {}) : !factor);
}

const OpInfo kUnpack = {
    .module = "torch.ops.fulmen", .name = "unpack", .target = "fulmen::unpack", .shape = unpacked_type};

const OpInfo kPackedLinear = {.module = "prims", .name = "packed_linear", .shape = product_type};

}  // namespace fulmen::ops
