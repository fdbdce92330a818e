#pragma once

#include "kernels/template.h"

namespace fulmen::fusion {

// Rewrites each `prims.scatter_reduce` in one of the forms of `loops/scatters.h`. One that must be deterministic on a
// GPU, and has an index for each element, stays with PyTorch.
Trace plan_scatters(const Trace& trace, const kernels::Options& options);

}  // namespace fulmen::fusion
