#pragma once

#include "kernels/template.h"

// The gradient of an embedding, as sums over the sorted lookups. Their order is fixed, and each row is written once.
namespace fulmen::kernels {

// The sorted lookups are divided into chunks. A first kernel adds up each chunk that has only one index, so that no
// warp of the second has much to add even if most lookups are of one row.
inline constexpr int64_t kLookupsOfChunk = 64;

// (summands, order, sorted indices, length=): the sum of each such chunk.
extern const OpInfo kSumChunks;

// (summands, order, where each row's lookups start, chunk sums, addend or None): the gradient.
extern const OpInfo kSumRows;

// Replaces PyTorch's CUDA kernels with those ops where there are many lookups. A tied weight's other gradient becomes
// the addend.
Trace sort_embedding_gradients(const Trace& trace, const Options& options);

}  // namespace fulmen::kernels
