#pragma once

#include "base/number_format.h"
#include "ops/tensor.h"

// Quantizing the operands of a matrix product, in primitives that fuse with whatever computes them.
namespace fulmen::ops {

// (x, exponent_bits, mantissa_bits): the byte for each float32, rounded to nearest even and saturated.
// E8M0 takes the exponent as it is.
extern const OpInfo kEncodeFloat;

// (codes, exponent_bits, mantissa_bits): the float32 for each.
extern const OpInfo kDecodeFloat;

// (codes): a contiguous copy of the transpose of a contiguous matrix of bytes. Left to fuse as any copy does, it would
// have kernels store single bytes far apart.
extern const OpInfo kTransposeCodes;

Term decode(const Term& codes, Minifloat type);

// One scale for a tensor, one for each row, or the blocks of a format.
struct Scaling {
  explicit Scaling(const std::string& name);

  bool is_by_row = false;
  const NumberFormat* blocks = nullptr;
};

// A matrix whose rows run along the depth of a product, with a byte for each element.
struct Quantized {
  Value codes;   // With blocks, rows are padded to a multiple of kPackingUnit.
  Value scales;  // Float32 with no dimensions or as a column, or else a code for each block.
  Value factor;  // The second level of scaling, if there is one.
  Minifloat type;
};

// The largest magnitude in a matrix, as a float32.
Value amax_of(Builder& b, const Value& matrix);

// `dim` is the depth. A scale for the whole tensor is made from `amax`, if that is given.
Quantized quantize(Builder& b, const Value& matrix, int dim, const Scaling& scaling, bool is_gradient,
                   const Value& amax = {});

Value dequantize(Builder& b, const Quantized& matrix, const Scaling& scaling, const Expr& depth, DType dtype);

// Lengthens a dimension of a matrix to a multiple of `unit`, with zeros.
Value pad_to_multiple(Builder& b, const Value& x, int dim, int64_t unit);

}  // namespace fulmen::ops
