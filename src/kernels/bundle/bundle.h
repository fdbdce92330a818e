#pragma once

#include "kernels/launch.h"

namespace fulmen::kernels {

// Puts small CUDA kernels that do not need each other into one launch, in which each has blocks of its own.
void bundle_small_kernels(Launches& launches);

}  // namespace fulmen::kernels
