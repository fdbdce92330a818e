#pragma once

#include "kernels/template.h"
#include "ops/matmul.h"

// What the passes that prepare for the Hopper kernel share.
namespace fulmen::kernels {

// Whether that kernel would take the ops that they make.
bool has_hopper_matmul(const Trace& trace, const Options& options);

// Those of a matmul that multiplies float32 matrices on a GPU.
std::optional<ops::Matmul> as_float_matmul(const Op& op);

// Puts 0 for what is not finite beyond the first place along `dim`. An infinity times the pieces of a number would
// otherwise add up to NaN, since their signs differ.
Value with_finite_corrections(Builder& b, const Value& pieces, int dim);

// A float32 matrix is the sum of three bfloat16 pieces, of which the first two have 16 of its bits. This gives the
// pieces of these numbers one after another along `dim`, each padded to a multiple of 8, and stored with
// `contiguous_dim` contiguous. The numbers rise, unless only one of them is above 0.
Value bfloat16_pieces(Builder& b, const Value& matrix, const std::vector<int>& pieces, int dim, int contiguous_dim);

// Has `value` become the result of an op that is being replaced. That costs nothing if only kernels read it.
void give_result(Builder& b, const Value& result, const Value& value);

}  // namespace fulmen::kernels
