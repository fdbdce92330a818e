#pragma once

#include "kernels/template.h"

namespace fulmen::kernels {

// In inference on a GPU, rewrites the matmuls with a K of 1, which add nothing up, as multiplications.
Trace open_outer_products(const Trace& trace, const Options& options);

}  // namespace fulmen::kernels
