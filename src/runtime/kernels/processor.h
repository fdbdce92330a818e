#pragma once

#include <cstddef>

#include "kernels/target.h"

namespace fulmen::kernels {

Cpu this_processor();

size_t usable_cores();

}  // namespace fulmen::kernels
