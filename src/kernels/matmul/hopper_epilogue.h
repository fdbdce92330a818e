#pragma once

#include <optional>

#include "kernels/matmul/hopper_tiling.h"
#include "loops/program.h"

// Pointwise programs as epilogues of the Hopper matmul.
namespace fulmen::kernels {

// An epilogue works on vectors of this many elements.
inline constexpr int64_t kEpilogueLanes = 8;

// With cheaper forms of `1 + erf(x)` and of division, wherever rounding to a half type hides the difference.
loops::Program with_cheaper_math(loops::Program program);

// None if it cannot be an epilogue: if it has accesses that are not vectors, or may fail.
std::optional<EpilogueCost> epilogue_cost(const loops::Program& program);

}  // namespace fulmen::kernels
