#pragma once

#include "ir/trace.h"

// Rewrites that make cuBLAS's matrix products faster.
namespace fulmen {

// Moves a GELU into the epilogue of the linear layer before it, in a trace that needs no gradient and still has its
// composites. The epilogue uses the tanh form, which is within 5e-4 of the other: less than bfloat16's rounding.
// It leaves the linears that are to be generated, which have epilogues of their own.
Trace fold_activations(const Trace& trace, const std::function<bool(const Op&)>& is_generated);

// For float32 products with few rows and a long inner dimension. The bias is added afterwards, since cuBLAS picks a
// much slower kernel with one. If the columns are few too, the product becomes a batch of short ones, to fill the GPU.
Trace reshape_thin_products(const Trace& flat);

}  // namespace fulmen
