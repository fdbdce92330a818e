#pragma once

#include "fusion/launch.h"

namespace fulmen::fusion {

// The windows of a kProducts program are the input [rows, depth] and then, for each product, its weight
// [columns, depth], its bias [rows, columns] and its result [rows, columns].
inline constexpr int kInputWindow = 0;
constexpr int weight_window(int product) { return 1 + 3 * product; }
constexpr int bias_window(int product) { return 2 + 3 * product; }
constexpr int result_window(int product) { return 3 + 3 * product; }

// Makes CUDA kernels of the matrix products that have only a few rows. Products of one input share a kernel, which
// may also absorb the kernel that computes the input, and a pointwise one that combines the products.
void fuse_products(Launches& launches, const Graph& graph, const Values& outputs,
                   const std::function<bool(Device)>& enabled);

}  // namespace fulmen::fusion
