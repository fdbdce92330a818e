#pragma once

#include "ir/trace.h"

namespace fulmen {

// For float32 products with few rows and a long inner dimension. The bias is added afterwards, since cuBLAS picks a
// much slower kernel with one. If the columns are few too, the product becomes a batch of short ones, to fill the GPU.
Trace reshape_thin_products(const Trace& flat);

}  // namespace fulmen
