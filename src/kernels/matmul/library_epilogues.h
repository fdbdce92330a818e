#pragma once

#include "kernels/template.h"

// What cuBLASLt does for the half-precision matmuls that are too large for generated code.
namespace fulmen::kernels {

// Moves a GELU, or a sum with another tensor, into the matmul before it, which becomes a library call.
// The epilogue has only GELU's tanh form, so the erf form stays in a kernel.
Trace fold_library_epilogues(const Trace& flat, const Options& options);

// The sums that it would move, unless something else came to read their matmuls.
ValueSet foldable_sums(const Trace& flat, const Gpu& gpu);

}  // namespace fulmen::kernels
