#pragma once

#include "ir/trace.h"

namespace fulmen {

// cuBLAS's fast kernels for half types need rows that are multiples of 16 bytes, and are several times faster than the
// others. This pads the operands of CUDA matmuls with zeros where the copies cost less than that gains.
Trace pad_matmuls(const Trace& flat);

}  // namespace fulmen
