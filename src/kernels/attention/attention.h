#pragma once

#include "kernels/launch.h"

namespace fulmen::fusion {

// The windows of an attention program, each [batch, heads, positions, features]. The mask's features are the keys.
enum AttentionWindow : uint8_t { kQueries, kKeys, kValues, kMask, kAttended };

// Replaces PyTorch's CUDA attention kernels, where they have few query positions or little work, with an op for
// `fuse_attention`. Keys and values that were repeated for each head of a group are read from their originals.
Trace take_over_attention(const Trace& trace, const std::function<bool(Device)>& enabled, int architecture);

// Makes a kernel of each such op.
void fuse_attention(Launches& launches, const Graph& graph);

}  // namespace fulmen::fusion
