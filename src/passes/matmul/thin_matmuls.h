#pragma once

#include "ir/trace.h"

namespace fulmen {

// For float32 matmuls with few rows and a long inner dimension. The bias is added afterwards, since cuBLAS picks a
// much slower kernel with one. If the columns are few too, the matmul becomes a batch of short ones, to fill the GPU.
Trace reshape_thin_matmuls(const Trace& flat);

}  // namespace fulmen
