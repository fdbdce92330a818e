#pragma once

#include "ir/type.h"

// Likely values of symbolic sizes. They steer choices, and never decide what is correct.
namespace fulmen::loops {

// The estimate of a size or a stride. One that is symbolic is never taken for 0 or 1, which it is only by chance.
int64_t guess(const Expr& size);

// How far an index moves when the named variable goes from 0 to 1 and the others stay at 0.
int64_t guess_step(const Expr& index, std::string_view name);

// Dimensions from the largest stride to the smallest.
Dims guess_order(const TensorType& type);

}  // namespace fulmen::loops
