#include "ops/precision/scaled_product.h"

#include "ops/backward.h"
#include "ops/known.h"
#include "ops/precision/quantize.h"
#include "ops/precision/unpack.h"
#include "symbolic/assumptions.h"

namespace fulmen::ops {
namespace {

constexpr int64_t kLibraryAlignment = 16;

// The library reads the scales of blocks in tiles, each of which interleaves four groups of rows.
constexpr int64_t kTileRows = 128;
constexpr int64_t kTileColumns = 4;
constexpr int64_t kGroupRows = 32;

std::vector<TensorType> library_type(const Args& args) {
  const Value& left = args[0].tensor();
  return {contiguous_type(args[6].as<DType>(), left.device(), {left.size(0), args[1].tensor().size(0)})};
}

// (left, right, left_scales, right_scales, scaling, is_gradient, dtype): `left @ right.T` on tensor cores.
const OpInfo kScaledMm = {.module = "prims", .name = "scaled_mm", .shape = library_type};

// (history, amax, earlier): puts an amax into a history, unseen by autograd. The last operand is what was read of it.
const OpInfo kRecordAmax = {.module = "prims", .name = "record_amax", .effects = kExternal, .shape = [](const Args&) {
                              return std::vector<TensorType>();
                            }};

Value contiguous(Builder& b, const Value& x) { return with_strides(b, x, contiguous_strides(x.sizes())); }

Value tiled_scales(Builder& b, const Value& scales) {
  Value padded = pad_to_multiple(b, pad_to_multiple(b, scales, 0, kTileRows), 1, kTileColumns);
  Shape tiles = {floor_div(padded.size(0), kTileRows), kTileRows / kGroupRows, kGroupRows,
                 floor_div(padded.size(1), kTileColumns), kTileColumns};
  return reshape(b, contiguous(b, permute(b, reshape(b, padded, tiles), {0, 3, 2, 1, 4})), {padded.numel()});
}

// The library takes two 4-bit codes in a byte, as packed weights have them.
Quantized for_library(Builder& b, Quantized matrix, const Scaling& scaling) {
  Value codes = pad_to_multiple(b, matrix.codes, 1, kLibraryAlignment);
  if (scaling.blocks != nullptr && scaling.blocks->bits == 4) {
    auto every_other = [&](int start) { return Term{b, slice(b, codes, 1, start, floor_div(codes.size(1), 2), 2)}; };
    codes = every_other(0) + every_other(1) * 16;
  }
  matrix.codes = is_by_columns(codes) ? b.emit_one(kTransposeCodes, {contiguous(b, transpose(b, codes, 0, 1))})
                                      : contiguous(b, codes);
  return matrix;
}

Value multiply_natively(Builder& b, const Quantized& left, const Quantized& right, const std::string& name,
                        DType dtype) {
  Scaling scaling(name);
  require(floor_mod(right.codes.size(0), kLibraryAlignment) == 0);
  require(scaling.blocks == nullptr || scaling.blocks->bits != 6);
  auto scales = [&](const Quantized& x) {
    return scaling.blocks != nullptr ? tiled_scales(b, x.scales) : contiguous(b, x.scales);
  };
  // Only with one scale for each tensor do all of the library's kernels give other types.
  DType given = scaling.blocks != nullptr || scaling.is_by_row ? DType::kBF16 : dtype;
  Term product{b, b.emit_one(kScaledMm,
                             {left.codes, right.codes, scales(left), scales(right), name, left.type == kE5M2, given})};
  return (left.factor ? product.wide() * (product.of(left.factor) * right.factor) : product).to(dtype);
}

void require_matrices(const Value& left, const Value& right) {
  require(left.rank() == 2 && right.rank() == 2 && left.dtype() == right.dtype() && left.device() == right.device());
  require(math_type(left.dtype()) == DType::kF32);
}

Value multiply(Builder& b, const Value& left, const Value& right) {
  return b.emit_one(aten("mm"), {left, transpose(b, right, 0, 1)});
}

// The arguments of `scaled_product`.
enum : uint8_t {
  kLeft,
  kRight,
  kLeftDim,
  kRightDim,
  kScaling,
  kIsNative,
  kIsGradient,
  kLeftAmax,
  kRightAmax,
  kHistory,
  kIsFirst
};

Values scaled_product(Builder& b, const Args& args) {
  const auto& name = args[kScaling].as<std::string>();
  Scaling scaling(name);
  require_matrices(args[kLeft].tensor(), args[kRight].tensor());
  auto dim = [&](int side) {
    require(args[kLeftDim + side] == Arg(0) || args[kLeftDim + side] == Arg(1));
    return static_cast<int>(args[kLeftDim + side].integer());
  };
  Expr depth = args[kLeft].tensor().size(dim(kLeft));
  require(decide_equal(depth, args[kRight].tensor().size(dim(kRight))));
  auto operand = [&](int side) {
    return quantize(b, args[side].tensor(), dim(side), scaling, side == kLeft && args[kIsGradient] == Arg(true),
                    args[kLeftAmax + side].tensor_or_none());
  };
  Quantized left = operand(kLeft);
  Quantized right = operand(kRight);
  DType dtype = args[kLeft].tensor().dtype();
  if (args[kIsNative] == Arg(true)) {
    left = for_library(b, left, scaling);
    return {multiply_natively(b, left, for_library(b, right, scaling), name, dtype)};
  }
  Value rounded = dequantize(b, left, scaling, depth, dtype);
  return {multiply(b, rounded, dequantize(b, right, scaling, depth, dtype))};
}

void scaled_product_derivative(Backward& d);

const OpInfo kScaledProduct = {.module = "torch.ops.fulmen",
                               .name = "scaled_product",
                               .target = "fulmen::scaled_product",
                               .family = Family::kComposite,
                               .decompose = scaled_product,
                               .derivative = scaled_product_derivative};

Value earlier_amax(Backward& d) {
  Term largest{d.builder, reduce(d.builder, prims::kAmax, d[kHistory].tensor(), {0}, false)};
  largest.value = largest.to(DType::kF32);
  return where(largest > 0, largest, d[kIsFirst] == Arg(true) ? Arg(amax_of(d.builder, d.grad())) : Arg(1));
}

// Rounding passes gradients straight through, and each gradient is a scaled product itself.
void scaled_product_derivative(Backward& d) {
  Builder& b = d.builder;
  Value history = d[kHistory].tensor_or_none();
  Value earlier = history ? earlier_amax(d) : Value();
  for (int side : {kLeft, kRight}) {
    int other = kRight - side;
    d.give(d[side], [&] {
      Args args{d.grad(),
                d[other],
                other,
                1 - d[kLeftDim + other].integer(),
                d[kScaling],
                d[kIsNative],
                true,
                earlier,
                d[kLeftAmax + other],
                Arg(),
                false};
      Value gradient = b.emit_one(kScaledProduct, args);
      return d[kLeftDim + side] == Arg(1) ? gradient : transpose(b, gradient, 0, 1);
    });
  }
  if (history) b.emit(kRecordAmax, {history, amax_of(b, d.grad()), earlier});
}

// (x, weight, codes, scales, factor, scaling, is_native), where `weight` is what the next three unpack to.
Values scaled_packed_product(Builder& b, const Args& args) {
  const Value& x = args[0].tensor();
  const Value& weight = args[1].tensor();
  const auto& name = args[5].as<std::string>();
  Scaling scaling(name);
  require_matrices(x, weight);
  require(decide_equal(x.size(1), weight.size(1)));
  Quantized left = quantize(b, x, 1, scaling, false);
  if (args[6] != Arg(true)) return {multiply(b, dequantize(b, left, scaling, x.size(1), x.dtype()), weight)};
  require(floor_mod(weight.size(1), kPackingUnit) == 0);
  auto as_floats = [&](const Value& x) { return x && x.dtype() == DType::kI32 ? decode({b, x}, kE8M23).value : x; };
  Quantized right{args[2].tensor(), as_floats(args[3].tensor()), as_floats(args[4].tensor_or_none()), left.type};
  return {multiply_natively(b, for_library(b, left, scaling), right, name, x.dtype())};
}

void scaled_packed_product_derivative(Backward& d) {
  d.give(d[0], [&] { return d.builder.emit_one(aten("mm"), {d.grad(), d[1]}); });
}

const OpInfo kScaledPackedProduct = {.module = "torch.ops.fulmen",
                                     .name = "scaled_packed_product",
                                     .target = "fulmen::scaled_packed_product",
                                     .family = Family::kComposite,
                                     .decompose = scaled_packed_product,
                                     .derivative = scaled_packed_product_derivative};

// (x, layer, text): nothing reads its result, so it is only in the first traces.
const OpInfo kRemark = {
    .module = "torch.ops.fulmen", .name = "remark", .target = "fulmen::remark", .shape = [](const Args& args) {
      return std::vector{contiguous_type(DType::kBool, args[0].tensor().device(), {0})};
    }};

}  // namespace

const OpInfo* find_precision_op(std::string_view target) {
  for (const OpInfo* info : {&kUnpack, &kScaledProduct, &kScaledPackedProduct, &kRemark}) {
    if (info->target == target) return info;
  }
  return nullptr;
}

}  // namespace fulmen::ops
