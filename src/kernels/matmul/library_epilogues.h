#pragma once

#include "kernels/template.h"
#include "ops/matmul.h"

// What cuBLASLt does for the half-precision products that are too large for generated code.
namespace fulmen::kernels {

// Moves a GELU, or a sum with another tensor, into the product before it, and marks the products that the runtime is
// to hand to cuBLASLt itself. The epilogue has only GELU's tanh form, so the erf form stays in a kernel.
Trace fold_into_products(const Trace& flat, const Options& options);

// The sums that it would move, unless something else came to read their products.
ValueSet foldable_sums(const Trace& flat, const Gpu& gpu);

bool is_marked_for_cublaslt(const Op& op);

// Whether a product is long enough on the GPU for the choice of its algorithm to matter.
bool is_large_product(int64_t rows, int64_t columns, int64_t depth);

}  // namespace fulmen::kernels
