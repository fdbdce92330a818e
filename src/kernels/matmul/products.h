#pragma once

#include "kernels/launch.h"
#include "kernels/matmul/small_products.h"

namespace fulmen::fusion {

// The windows of a kProducts or kWarpgroupProducts program are the input [rows, depth] and then, for each product, its
// weight [columns, depth], its bias [rows, columns] and its result [rows, columns]. A packed weight is its codes, and
// has scales and perhaps a factor.
inline constexpr int kInputWindow = 0;
inline constexpr int kWindowsOfProduct = 5;
constexpr int weight_window(int product) { return 1 + kWindowsOfProduct * product; }
constexpr int bias_window(int product) { return 2 + kWindowsOfProduct * product; }
constexpr int result_window(int product) { return 3 + kWindowsOfProduct * product; }
constexpr int scales_window(int product) { return 4 + kWindowsOfProduct * product; }
constexpr int factor_window(int product) { return 5 + kWindowsOfProduct * product; }

// The depth of a kWarpgroupProducts program is a multiple of this, and its biases are the same for every row.
inline constexpr int64_t kWarpgroupDepth = 64;

// Appends the five windows of a product.
void add_product_windows(Launch& compound, const Graph& graph, const Product& product, const Value& result);

// Whether each element of a pointwise kernel reads the same element of the tensor, and no other.
bool follows(const Launch& launch, const Value& tensor);

// How many launches read each stored tensor. The caller counts as one.
ValueMap<size_t> count_readers(const Launches& launches, const Graph& graph, const Values& outputs);

// Makes CUDA kernels of the matrix products that have only a few rows. Products of one input share a kernel, which
// may also absorb the kernel that computes the input, and a pointwise one that combines the products.
void fuse_products(Launches& launches, const Graph& graph, const Values& outputs,
                   const std::function<bool(Device)>& enabled, int architecture);

// Makes CPU kernels of the tiny products whose sizes come up often enough to be worth compiling for.
void fuse_tiny_cpu_products(Launches& launches, const Graph& graph, const Values& outputs,
                            const std::function<bool(Device)>& enabled);

// Makes a CPU kernel of each product with a packed weight.
void fuse_packed_cpu_products(Launches& launches, const Graph& graph, const Values& outputs);

}  // namespace fulmen::fusion
