#pragma once

#include "kernels/matmul/operands.h"

// The libraries as candidates: cuBLASLt, which the runtime calls itself, and whatever PyTorch calls.
namespace fulmen::kernels {

// From here on a GPU's library is bound by arithmetic, and below by starting and by reading b.
inline constexpr int64_t kLeastLargeM = 256;

// The tensor cores' instruction takes this many rows. With up to as many, a matmul is a few matrix-vector products.
inline constexpr int64_t kMmaRows = 16;

double library_time(const MatmulSizes& sizes, const Gpu& gpu);

// Of any op that multiplies matrices. A sum of matmuls takes a call for each term, and so do the parts of one.
double library_time(const Op& op, const Gpu& gpu);

// Whether it is long enough for the choice of cuBLASLt's algorithm to matter.
bool is_large_matmul(int64_t m, int64_t n, int64_t k);

// Of a library call in a fused trace.
bool is_marked_for_cublaslt(const Op& call);

}  // namespace fulmen::kernels
