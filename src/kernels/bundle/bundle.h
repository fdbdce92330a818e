#pragma once

#include <span>

#include "kernels/launch.h"

namespace fulmen::kernels {

// One kernel for CUDA loops that can be hooks and do not need each other. Each has blocks of its own.
Launch bundle(std::span<const Launch* const> members);

}  // namespace fulmen::kernels
