#pragma once

#include "ir/trace.h"

namespace fulmen {

// Computes each distinct value once, and drops ops that change nothing, such as a copy into the same layout.
// It creates no value, so the first of equal values stands for the rest. It ignores gradients and which outputs
// share memory: autodiff comes before it and `own_results` after.
Trace eliminate_common_subexpressions(const Trace& trace);

// The `results`, which are the outputs above, keep their strides even along dimensions of size 1.
Trace eliminate_common_subexpressions(const Trace& trace, const Values& results);

}  // namespace fulmen
