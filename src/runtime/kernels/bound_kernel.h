#pragma once

#include "runtime/kernels/backends.h"

namespace fulmen::kernels {

// The kernel of one fusion: it works out its program's parameters from the numbers of each call.
std::shared_ptr<const Kernel> bind(const Op& fusion, std::shared_ptr<Backend> backend);

// The parameters of the call that was traced, unless that had nothing to compute.
Numbers likely_parameters(const fusion::Fusion& fusion);

}  // namespace fulmen::kernels
