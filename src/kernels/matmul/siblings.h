#pragma once

#include "ir/trace.h"

namespace fulmen::kernels {

// Makes one product of several that have a factor in common, or whose results are only added up. A narrow product
// takes as long as reading or writing its large matrix, which a merged one does once. Wide ones gain nothing, and at
// most one of them is taken along. Only half-precision CUDA products of fixed sizes are merged.
Trace merge_sibling_products(const Trace& flat);

}  // namespace fulmen::kernels
