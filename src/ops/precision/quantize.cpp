#include "ops/precision/quantize.h"

#include <cmath>

namespace fulmen::ops {
namespace {

using namespace prims;

// Keeps a scale and its reciprocal finite.
constexpr double kLeastAmax = 0x1p-100;

decltype(OpInfo::shape) converted_to(DType dtype) {
  return [dtype](const Args& args) { return kConvert.shape({args[0], dtype}); };
}

std::vector<TensorType> transposed_type(const Args& args) {
  const Value& codes = args[0].tensor();
  return {contiguous_type(codes.dtype(), codes.device(), {codes.size(1), codes.size(0)})};
}

Term encode(const Term& x, Minifloat type) {
  return x.of(x.b.emit_one(kEncodeFloat, {x, type.exponent_bits, type.mantissa_bits}));
}

Term largest_along(const Term& x, int dim) { return x.of(reduce(x.b, kAmax, x(kAbs), {dim}, true)); }

Term scale_for(const Term& amax, double largest) { return amax(kMaximum, kLeastAmax) / largest; }

Quantized by_tensor(const Term& x, Minifloat type, const Value& known_amax) {
  Term scale = scale_for(x.of(known_amax ? known_amax : amax_of(x.b, x)).to(DType::kF32), type.largest());
  Term scaled = x * (1 / scale);
  // An infinity would saturate, where a scale of its own makes it a NaN.
  if (known_amax) scaled.value = scaled + x * 0;
  return {encode(scaled, type), scale, {}, type};
}

Quantized by_row(const Term& x, Minifloat type) {
  Term scale = scale_for(largest_along(x, 1), type.largest());
  return {encode(x * (1 / scale), type), scale, {}, type};
}

Quantized by_block(const Term& x, const NumberFormat& format, const Value& amax) {
  Builder& b = x.b;
  Minifloat type = format.minifloat;
  Value padded = pad_to_multiple(b, x, 1, kPackingUnit);
  Shape grid = {padded.size(0), floor_div(padded.size(1), format.block)};
  Term blocks = x.of(reshape(b, padded, {grid[0], grid[1], format.block}));
  Term largest = largest_along(blocks, 2);
  if (format.scale == NumberFormat::kPowerOfTwo) {
    Term scales = encode(largest * std::ldexp(1.0, -std::ilogb(type.largest())), kE8M0);
    Term codes = encode(blocks * (1 / decode(scales, kE8M0)), type);
    return {reshape(b, codes, padded.sizes()), reshape(b, scales, grid), {}, type};
  }
  Term factor = scale_for(x.of(amax), type.largest() * kE4M3.largest());
  Term scales = encode(largest / type.largest() / factor, kE4M3);
  Term step = decode(scales, kE4M3) * factor;
  Term codes = encode(blocks / where(step.eq(0), 1, step), type);
  return {reshape(b, codes, padded.sizes()), reshape(b, scales, grid), factor, type};
}

}  // namespace

const OpInfo kEncodeFloat = {.module = "prims",
                             .name = "encode_float",
                             .family = Family::kElementwise,
                             .shape = converted_to(DType::kU8),
                             .scalar = "fm_encode_float({0}, {1}, {2})"};

const OpInfo kDecodeFloat = {.module = "prims",
                             .name = "decode_float",
                             .family = Family::kElementwise,
                             .shape = converted_to(DType::kF32),
                             .scalar = "fm_decode_float({0}, {1}, {2})"};

const OpInfo kTransposeCodes = {.module = "prims", .name = "transpose_codes", .shape = transposed_type};

Term decode(const Term& codes, Minifloat type) {
  return codes.of(codes.b.emit_one(kDecodeFloat, {codes, type.exponent_bits, type.mantissa_bits}));
}

Scaling::Scaling(const std::string& name) : is_by_row(name == "rowwise"), blocks(find_format(name)) {
  require(is_by_row || name == "tensorwise" || (blocks != nullptr && blocks->block != 0));
}

// Row by row first, which the kernel of a norm or of an activation can do as it goes.
Value amax_of(Builder& b, const Value& matrix) {
  int inner = is_by_columns(matrix) ? 0 : 1;
  return reduce(b, kAmax, largest_along(Term{b, matrix}.wide(), inner), {0, 1}, false);
}

Quantized quantize(Builder& b, const Value& matrix, int dim, const Scaling& scaling, bool is_gradient,
                   const Value& amax) {
  auto along_depth = [&](const Value& x) { return dim == 1 ? x : transpose(b, x, 0, 1); };
  Term x = Term{b, matrix}.wide();
  if (scaling.blocks != nullptr) {
    bool has_factor = scaling.blocks->scale == NumberFormat::kTwoLevel;
    return by_block(x.of(along_depth(x)), *scaling.blocks, has_factor ? amax_of(b, x) : Value());
  }
  Minifloat type = is_gradient ? kE5M2 : kE4M3;
  if (scaling.is_by_row) return by_row(x.of(along_depth(x)), type);
  // Transposed last, so that the products along either dimension share the codes.
  Quantized whole = by_tensor(x, type, amax);
  whole.codes = along_depth(whole.codes);
  return whole;
}

Value dequantize(Builder& b, const Quantized& matrix, const Scaling& scaling, const Expr& depth, DType dtype) {
  Term elements = decode({b, matrix.codes}, matrix.type);
  if (scaling.blocks == nullptr) return (elements * matrix.scales).to(dtype);
  Term steps = decode({b, unsqueeze(b, matrix.scales, {2})}, matrix.factor ? kE4M3 : kE8M0);
  if (matrix.factor) steps.value = steps * matrix.factor;
  Value blocks = reshape(b, elements, {matrix.scales.size(0), matrix.scales.size(1), scaling.blocks->block});
  return convert(b, slice(b, reshape(b, steps * blocks, matrix.codes.sizes()), 1, 0, depth), dtype);
}

Value pad_to_multiple(Builder& b, const Value& x, int dim, int64_t unit) {
  if (floor_mod(x.size(dim), unit) == 0) return x;
  if (is_by_columns(x)) return transpose(b, pad_to_multiple(b, transpose(b, x, 0, 1), 1 - dim, unit), 0, 1);
  Shape sizes = x.sizes();
  sizes[dim] = steps_within(sizes[dim], unit) * unit;
  return b.emit_one(kUpdateSlice, {full(b, sizes, 0, x.dtype(), x.device()), x, dim, 0, 1});
}

}  // namespace fulmen::ops
