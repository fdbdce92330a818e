#pragma once

#include <optional>

#include "base/number_format.h"
#include "kernels/template.h"

// The matrix products that generated code computes faster than cuBLAS does.
namespace fulmen::kernels {

// The depth of a warpgroup product is a multiple of this, and its biases are the same for every row.
inline constexpr int64_t kWarpgroupDepth = 64;

// A tensor seen as a matrix.
struct Matrix {
  const Node* view = nullptr;
  Shape sizes, strides;
};

Window window_of(const Launch& joined, const Graph& graph, const Matrix& matrix);

struct Product {
  size_t position;  // Among the launches.
  Matrix input, weight, bias;
  Matrix scales, factor;  // Of a packed weight, whose strides are those of its codes.
  Packing packing;
  bool uses_warpgroups = false;  // It has too many rows for the matrix-vector kernels.

  bool has_contiguous_depth() const { return weight.strides[1] == 1; }
};

// A weight is [columns, depth], and the bias and the result are [rows, columns]. A packed weight is its codes, and has
// scales and perhaps a factor.
struct ProductWindows {
  Window weight, bias, result, scales, factor;

  void fields(Fields& f) { f(weight, bias, result, scales, factor); }
};

ProductWindows windows_of(const Launch& joined, const Graph& graph, const Product& product, const Value& result);

// Whether it is a `linear`, `mm` or `addmm`, with a weight that may be packed.
bool is_product(const Op& op);

// The op's operands, if it is a `linear`, `mm` or `addmm` whose input can be seen as a matrix.
std::optional<Product> as_dense_product(const Graph& graph, const Op& op, size_t position);

// The op's operands, if it is a product of a few rows.
std::optional<Product> as_product(const Graph& graph, const Op& op, size_t position, const Gpu& gpu);

// Whether the product of this input with a packed weight is best made without unpacking that.
bool suits_packed_kernel(const Value& input, const Gpu& gpu);

// The same with more rows, on the GPUs that have warpgroup instructions. `bias` may be null.
bool suits_packed_warpgroups(const Value& input, const Value& bias, const Gpu& gpu);

// Whether they are faster than cuBLAS at a product of these sizes, with a weight that is not packed.
bool suits_warpgroups(DType dtype, const Expr& rows, const Expr& columns, const Expr& depth, const Gpu& gpu);

// Rewrites CUDA matrix products of depth one, which add nothing up, as multiplications.
Trace open_outer_products(const Trace& trace, const Options& options);

}  // namespace fulmen::kernels
