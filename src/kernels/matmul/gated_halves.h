#pragma once

#include "kernels/template.h"

namespace fulmen::kernels {

// On CUDA, makes two matmuls of one whose result is only used as two halves that meet element for element, as in a
// gated activation. That can then be an epilogue.
Trace split_gated_matmuls(const Trace& trace, const Options& options);

}  // namespace fulmen::kernels
