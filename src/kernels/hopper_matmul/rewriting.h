#pragma once

#include "kernels/template.h"
#include "ops/matmul.h"

// What the passes that prepare for the Hopper kernel share.
namespace fulmen::kernels {

// Whether that kernel would take the ops that they make.
bool has_hopper_matmul(const Trace& trace, const Options& options);

// Those of a matmul that multiplies float32 matrices on a GPU.
std::optional<ops::Matmul> as_float_matmul(const Op& op);

// bfloat16 tensors that add up to a float32 one. Two have 16 of its bits, and three have all.
Values bfloat16_pieces(Builder& b, const Value& x, int count);

// The matrices one after another along `dim`, stored with this dimension contiguous.
Value join_matrices(Builder& b, Values matrices, int dim, int contiguous_dim);

// Has `value` become the result of an op that is being replaced. That costs nothing if only kernels read it.
void give_result(Builder& b, const Value& result, const Value& value);

}  // namespace fulmen::kernels
