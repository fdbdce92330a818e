#pragma once

#include "kernels/template.h"

namespace fulmen::fusion {

// Rewrites primitives that would make poor kernels: a long reduction with few results becomes two reductions,
// of which the first has enough results to occupy the device, and a cat of very many tensors becomes a tree.
Trace split_large_ops(const Trace& trace, const kernels::Options& options);

}  // namespace fulmen::fusion
