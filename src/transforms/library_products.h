#pragma once

#include "ir/trace.h"

// Rewrites that make cuBLAS's matrix products faster.
namespace fulmen {

// Moves a GELU into the epilogue of the linear layer before it, in a trace that needs no gradient and still has its
// composites. The epilogue uses the tanh form, which is within 5e-4 of the other: less than bfloat16's rounding.
Trace fold_activations(const Trace& trace);

// Cuts a float32 product with few results and a long inner dimension into a batch of short ones, which fills the GPU.
Trace split_long_products(const Trace& flat);

}  // namespace fulmen
