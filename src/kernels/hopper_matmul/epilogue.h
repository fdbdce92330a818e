#pragma once

#include <optional>

#include "kernels/hopper_matmul/tiling.h"

// The epilogues of the Hopper matmul: pointwise programs, and those that also reduce the columns of `kSummedRows` rows.
namespace fulmen::kernels {

// An epilogue works on vectors of this many elements.
inline constexpr int64_t kEpilogueLanes = 8;

// A warp finishes this many rows at a time.
inline constexpr int64_t kSummedRows = 16;

// Where such a program finds the current element of a matrix with `n` columns, and that of a vector with one for each.
struct EpilogueIndices {
  Expr element, column;

  EpilogueIndices(const loops::Program& program, const Expr& n);
};

bool can_be_epilogue(const Launch& launch, const Value& result, const Expr& n);

// None if it cannot be an epilogue: if it has accesses that are not vectors, or may fail.
std::optional<EpilogueCost> epilogue_cost(const loops::Program& program);

}  // namespace fulmen::kernels
