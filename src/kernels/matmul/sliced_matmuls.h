#pragma once

#include "kernels/template.h"

namespace fulmen::kernels {

// On CUDA, makes several matmuls of one whose result is only used in slices of its columns, if what follows a slice can
// then be an epilogue: a gate of two halves with a few rows, or a rotary embedding on joint queries, keys and values.
Trace split_sliced_matmuls(const Trace& trace, const Options& options);

}  // namespace fulmen::kernels
