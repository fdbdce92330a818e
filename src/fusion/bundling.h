#pragma once

#include "kernels/launch.h"

// Small CUDA kernels that do not need each other are moved together, and become one launch.
namespace fulmen::fusion {

// For a step whose time goes into launches. Even a bundle of one gains, since it starts while the kernel before it
// runs.
void bundle_small_kernels(kernels::Launches& launches);

// For any other. It takes the simple kernels that read only inputs, such as casts of weights, or that no other kernel
// reads, such as the last sums of gradients.
void bundle_side_kernels(kernels::Launches& launches);

}  // namespace fulmen::fusion
