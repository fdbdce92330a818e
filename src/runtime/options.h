#pragma once

#include "kernels/template.h"

// The target that this machine is, and what the environment says about templates.
namespace fulmen {

// What all of its GPUs can do. Starts the CUDA driver.
kernels::Gpu query_gpu();

// With this processor and that GPU, as far as $FULMEN_TARGET, $FULMEN_TEMPLATES and their shorthands leave them.
// Throws std::invalid_argument if one of those makes no sense.
kernels::Options read_options(kernels::Gpu gpu = {});

// Throws the same for any environment variable. Touches no GPU.
void check_settings();

}  // namespace fulmen
