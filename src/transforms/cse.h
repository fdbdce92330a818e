#pragma once

#include "ir/trace.h"

namespace fulmen {

// Computes each distinct value once, and drops ops that change nothing, such as a copy into the same layout.
// It creates no value, so the first of equal values stands for the rest. It ignores gradients and which outputs
// share memory: autodiff comes before it and `own_results` after.
Trace eliminate_common_subexpressions(const Trace& trace);

}  // namespace fulmen
