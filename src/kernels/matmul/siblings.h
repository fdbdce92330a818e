#pragma once

#include "ir/trace.h"

namespace fulmen::kernels {

// Makes one matmul of several that have a factor in common, or whose results are only added up. A narrow matmul
// takes as long as reading or writing its large matrix, which a merged one does once. Wide ones gain nothing, and at
// most one of them is taken along. Only half-precision CUDA matmuls of fixed sizes are merged.
Trace merge_sibling_matmuls(const Trace& flat);

}  // namespace fulmen::kernels
