#pragma once

#include "kernels/template.h"

namespace fulmen::kernels {

// Rewrites matmuls that have a K or an N of a few as primitives, which fuse with what reads or computes their one large
// tensor. Such are the first and the last layer of a network on coordinates.
Trace open_narrow_matmuls(const Trace& trace, const Options& options);

}  // namespace fulmen::kernels
