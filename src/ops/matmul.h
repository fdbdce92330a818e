#pragma once

#include <optional>

#include "ir/builder.h"

namespace fulmen::ops {

// (a, b, bias): `a @ b + bias`, for operands of any layout. Keywords give the rest: `transposed` if b is [N, K],
// `grouped` and its `offs`, `scale_a` and `scale_b`, `alpha` and `beta`, `out_dtype`.
//
// Its body is the one library call that computes it, which runs unless a kernel takes the op.
extern const OpInfo kMatmul;

// Two calls that only cuBLASLt makes in one kernel.
// (a, b, bias, addend): `a @ b + bias + addend`, with the sizes of the addend. The bias may be None.
extern const OpInfo kMmAdd;

// (a, b, bias, sizes, input_sizes): the tanh form of GELU, of `a @ b + bias`. Unless `input_sizes` is None, the GELU's
// input is a second result.
extern const OpInfo kMmGelu;

// Two ops that only Fulmen's kernel makes in one launch. Their operands are matrices of one half type.
// (lefts, rights, bias, dtype): the sum of each `left @ right` and the bias, which may be None, rounded once.
extern const OpInfo kSumOfMatmuls;

// (a, b, parts): float32 matrices that add up to `a @ b`. Each has the next part of K, in whole steps of 64.
extern const OpInfo kMatmulInParts;

// cuBLAS's fast kernels for half types need rows that are multiples of this many elements.
constexpr int64_t kHalfAlignment = 8;

inline bool is_half_on_gpu(const Value& value) { return value.device().is_cuda() && is_half(value.dtype()); }

struct Matmul {
  Value a;                    // [..., K]. Unless it is batched, all of its other dimensions make up M.
  Value b;                    // [K, N], [N, K] if it is transposed, or [batch, K, N].
  Value bias;                 // Broadcasts to the result. May be empty.
  Value addend;               // Only in a kMmAdd.
  bool applies_gelu = false;  // Only a kMmGelu does.
  bool is_transposed = false;
  bool is_scaled = false;
  bool is_grouped = false;
  bool is_ordinary = false;  // The operands have one floating dtype, and nothing scales or groups them.

  bool is_batched() const { return b.rank() > 2; }
  bool has_epilogue() const { return addend || applies_gelu; }

  // Whether it is `a @ b + bias` of two matrices as they are.
  bool is_addmm() const { return is_ordinary && !is_batched() && !is_transposed && !has_epilogue(); }

  Expr m() const;
  const Expr& n() const { return b.size(is_transposed ? -2 : -1); }
  const Expr& k() const { return a.size(-1); }
  Expr multiplications() const { return a.numel() * n(); }

  // As [M, K] and [K, N].
  Value a_matrix(Builder& builder) const;
  Value b_matrix(Builder& builder) const;
};

// Emits an ordinary one. With a transposed b, the bias is a vector. A batched one has none.
Value matmul(Builder& builder, const Value& a, const Value& b, const Value& bias = {}, bool is_transposed = false);

std::optional<Matmul> as_matmul(const Op& op);

// The same if it is ordinary and not batched.
std::optional<Matmul> as_plain_matmul(const Op& op);

// What a library call computes, such as `ltorch.addmm` or a kMmAdd, if that is a matmul.
std::optional<Matmul> matmul_of_call(const Op& call);

// Of such a call, a kSumOfMatmuls or a kMatmulInParts. Any other op has none.
Expr multiplications_of(const Op& op);

// The kMatmul that has this call beneath it, or null if there is none.
OpRef matmul_over(const OpRef& call);

// The reverse.
Op call_beneath(const Op& matmul);

}  // namespace fulmen::ops
