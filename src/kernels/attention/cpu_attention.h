#pragma once

#include "kernels/launch.h"

namespace fulmen::fusion {

// The windows of a kCpuAttentionGradients program. A kCpuAttention program has the first six.
// All are [batch, heads, positions, features], except that the log-sum-exp has no features and the mask has keys.
enum CpuAttentionWindow : uint8_t {
  kCpuQueries,
  kCpuKeys,
  kCpuValues,
  kCpuMask,
  kCpuOutput,
  kCpuLogSums,
  kCpuOutputGradient,
  kCpuQueryGradient,
  kCpuKeyGradient,
  kCpuValueGradient
};

// A forward task is this many queries of one head. A backward task is one head of the keys.
inline constexpr int64_t kTaskQueries = 32;
inline constexpr int64_t kMostCpuFeatures = 256;

// Makes kernels of PyTorch's float32 attention on the CPU and of its gradients, at the sizes where they gain.
// Unless Fulmen `multiplies_faster` than the library, that is only where they skip more hidden keys.
void fuse_cpu_attention(Launches& launches, const Graph& graph, const std::function<bool(Device)>& enabled,
                        bool multiplies_faster);

}  // namespace fulmen::fusion
