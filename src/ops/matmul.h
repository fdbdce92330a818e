#pragma once

#include <optional>

#include "ir/builder.h"

// The library's products of two matrices, seen alike whichever op they are.
namespace fulmen::ops {

// (left, right, bias, addend): `left @ right + bias + addend`, with the sizes of the addend. The bias may be None.
extern const OpInfo kMmAdd;

// (left, right, bias, sizes, input_sizes): the tanh form of GELU, of `left @ right + bias`. Unless `input_sizes` is
// None, the GELU's input is a second result.
extern const OpInfo kMmGelu;

// cuBLAS's fast kernels for half types need rows that are multiples of this many elements.
constexpr int64_t kHalfAlignment = 8;

inline bool is_half_on_gpu(const Value& value) { return value.device().is_cuda() && is_half(value.dtype()); }

struct MatrixProduct {
  Value left;    // All but its last dimension are rows.
  Value right;   // As the op has it: transposed, for a linear.
  Value bias;    // Broadcasts to the result. May be empty.
  Value addend;  // Only in a kMmAdd.
  bool is_linear = false;

  Expr rows() const;
  const Expr& depth() const { return left.size(-1); }
  const Expr& columns() const { return right.size(is_linear ? 0 : 1); }

  // The operands as those of an `mm`.
  Value left_matrix(Builder& b) const;
  Value right_matrix(Builder& b) const;
};

// For a `linear`, `mm` or `addmm`.
std::optional<MatrixProduct> as_plain_product(const Op& op);

// For those, and the two ops above.
std::optional<MatrixProduct> as_matrix_product(const Op& op);

}  // namespace fulmen::ops
