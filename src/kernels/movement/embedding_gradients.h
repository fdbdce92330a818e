#pragma once

#include "kernels/launch.h"

// The gradient of an embedding, as sums over the sorted lookups. Their order is fixed, and each row is written once.
namespace fulmen::fusion {

// The sorted lookups are divided into chunks. A first kernel adds up each chunk that has only one index, so that no
// warp of the second has much to add even if most lookups are of one row.
inline constexpr int64_t kLookupsOfChunk = 64;

// The windows of a kSumRows program. The first kernel has sorted indices for bounds, and no chunk sums or addend.
// The second has the position at which each row's lookups start.
enum SumRowsWindow : uint8_t { kSummands, kOrder, kBounds, kChunkSums, kAddend, kSums };

// Replaces PyTorch's CUDA kernels where there are many lookups. A tied weight's other gradient becomes the addend.
Trace take_over_embedding_gradients(const Trace& trace, const std::function<bool(Device)>& enabled);

// Makes kernels of the ops that this left.
void fuse_embedding_gradients(Launches& launches, const Graph& graph);

}  // namespace fulmen::fusion
