#include "kernels/matmul/operands.h"

#include <algorithm>

#include "ops/matmul.h"
#include "ops/precision/unpack.h"
#include "ops/tensor.h"

namespace fulmen::kernels {
namespace {

// With more rows cuBLAS is faster. The larger limit is for the products that run on tensor cores.
constexpr int64_t kMaxRows = 4;
constexpr int64_t kMaxTensorCoreRows = 16;

// With more, unpacking the weight for the CPU's library is faster.
constexpr int64_t kMaxPackedCpuRows = 64;

// Multiplications. Up to here most of the time of the CPU's library goes into being called.
constexpr int64_t kMaxCpuWork = 1 << 18;

// Each block takes the whole depth of a few columns. That suits neither a deep product of few columns, nor a shallow
// one of many.
constexpr int64_t kFewColumns = 1024;
constexpr int64_t kMaxDepthOfFew = 1 << 14;
constexpr int64_t kManyColumns = 1 << 14;
constexpr int64_t kMinDepthOfMany = 512;

// A weight that is contiguous along its columns is read in narrow strips, at two thirds of the memory's speed.
constexpr int64_t kMaxBytesInStrips = 32 << 20;

// Warpgroups win where a product takes little longer than its launch, since they start early and share launches.
constexpr int64_t kMaxWarpgroupRows = 128;
constexpr int64_t kLeastWarpgroupSide = 256;
constexpr int64_t kMaxWarpgroupDepthPerColumn = 8;
constexpr int64_t kMaxWarpgroupWeight = 1 << 23;

// With more, cuBLAS is so much faster that it pays for the unpacking.
constexpr int64_t kMaxPackedWarpgroupRows = 1024;

constexpr int64_t kVectorBytes = 16;

std::optional<Matrix> as_rows(const Node& x) {
  Shape sizes = {product(Shape(x.sizes.begin(), x.sizes.end() - 1)), x.sizes.back()};
  std::optional<Shape> strides = view_strides(x.value.type(), sizes);
  if (!strides) return std::nullopt;
  return Matrix{&x, sizes, {sizes[0] == 1 ? 0 : (*strides)[0], (*strides)[1]}};
}

Matrix broadcast_to(const Node& x, const Shape& sizes) {
  Matrix matrix{&x, sizes, {0, 0}};
  for (int back = 1; back <= x.value.rank(); ++back) {
    if (x.value.size(-back) != 1) matrix.strides[2 - back] = x.value.strides()[x.value.rank() - back];
  }
  return matrix;
}

bool has_fast_cpu_kernel(const Product& product) {
  const Matrix& input = product.input;
  Expr work = input.sizes[0] * fulmen::product(product.weight.sizes);
  return input.view->value.dtype() == DType::kF32 && work.is_constant() && work.value() > 0 &&
         work.value() <= kMaxCpuWork && product.has_contiguous_depth() && input.strides[1] == 1 &&
         (input.sizes[0] == 1 || input.strides[0] == input.sizes[1]);
}

int64_t most_rows(DType dtype, const Gpu& gpu) { return is_half(dtype) && gpu.has_mma ? kMaxTensorCoreRows : kMaxRows; }

bool has_fast_kernel(const Product& product, const Gpu& gpu) {
  if (!product.input.view->value.device().is_cuda()) return has_fast_cpu_kernel(product);
  DType dtype = product.input.view->value.dtype();
  const Expr& rows = product.input.sizes[0];
  auto is_fixed = [](const Expr& size) { return size.is_constant() && size.value() > 0 && size.value() < (1 << 30); };
  if (!is_half(dtype) && dtype != DType::kF32) return false;
  if (!is_fixed(rows) || !std::ranges::all_of(product.weight.sizes, is_fixed) || product.input.strides[1] != 1)
    return false;
  int64_t columns = product.weight.sizes[0].value();
  int64_t depth = product.weight.sizes[1].value();
  if ((columns < kFewColumns && depth > kMaxDepthOfFew) || (columns > kManyColumns && depth < kMinDepthOfMany))
    return false;
  if (!product.has_contiguous_depth() && columns * depth > kMaxBytesInStrips / item_size(dtype)) return false;
  int fast = product.has_contiguous_depth() ? 1 : 0;
  if (product.weight.strides[fast] != 1 || product.weight.sizes[fast].value() * item_size(dtype) % kVectorBytes != 0)
    return false;
  return rows.value() <= (product.has_contiguous_depth() ? most_rows(dtype, gpu) : kMaxRows);
}

bool has_warpgroup_kernel(const Product& product, const Gpu& gpu) {
  const Value& input = product.input.view->value;
  bool has_bias_for_each_row = product.bias.view != nullptr && product.bias.strides[0] != 0;
  return input.device().is_cuda() && product.has_contiguous_depth() && product.input.strides[1] == 1 &&
         !has_bias_for_each_row &&
         suits_warpgroups(input.dtype(), product.input.sizes[0], product.weight.sizes[0], product.weight.sizes[1], gpu);
}

std::optional<Product> as_packed_product(const Graph& graph, const Op& op, size_t position, const Gpu& gpu) {
  auto node = [&](const Value& value) -> const Node& { return graph[graph.find(value)]; };
  ops::PackedMatrix weight(op.args);
  std::optional<Matrix> input = as_rows(node(op.args[ops::PackedMatrix::kArguments].tensor()));
  if (!input) return std::nullopt;
  Product product{.position = position,
                  .input = *input,
                  .weight = {&node(weight.codes), {weight.rows, weight.depth}, {weight.codes.size(1), 1}},
                  .scales = {&node(weight.scales)},
                  .factor = {weight.factor ? &node(weight.factor) : nullptr},
                  .packing = weight.packing,
                  .uses_warpgroups = !suits_packed_kernel(input->view->value, gpu)};
  if (Value bias = op.args[ops::PackedMatrix::kArguments + 1].tensor_or_none())
    product.bias = broadcast_to(node(bias), {input->sizes[0], weight.rows});
  return product;
}

bool is_outer_product(const Op& op) {
  if (!op.info->shape || (op.info->target != "aten::mm" && op.info->target != "aten::bmm")) return false;
  return op.args[0].tensor().size(-1) == 1 && is_basic(op.result().dtype()) && op.result().device().is_cuda();
}

}  // namespace

Window window_of(const Launch& joined, const Graph& graph, const Matrix& matrix) {
  if (matrix.view == nullptr) return {};
  Window found = window_of(joined, graph, matrix.view->value);
  found.sizes = matrix.sizes;
  found.strides = matrix.strides;
  return found;
}

ProductWindows windows_of(const Launch& joined, const Graph& graph, const Product& product, const Value& result) {
  const Expr& columns = product.weight.sizes[0];
  Matrix matrix{&graph[graph.find(result)], {product.input.sizes[0], columns}, {columns, 1}};
  auto window = [&](const Matrix& each) { return window_of(joined, graph, each); };
  return {window(product.weight), window(product.bias), window(matrix), window(product.scales), window(product.factor)};
}

bool is_product(const Op& op) { return op.is(ops::kPackedLinear) || ops::as_plain_product(op); }

std::optional<Product> as_dense_product(const Graph& graph, const Op& op, size_t position) {
  std::optional<ops::MatrixProduct> plain = ops::as_plain_product(op);
  if (!plain) return std::nullopt;
  auto node = [&](const Value& operand) -> const Node& { return graph[graph.find(operand)]; };
  std::optional<Matrix> input = as_rows(node(plain->left));
  if (!input || !is_contiguous(op.result().type())) return std::nullopt;
  const Node& weight = node(plain->right);
  Product product{position, *input, {&weight, weight.sizes, weight.value.strides()}};
  if (!plain->is_linear) {
    std::ranges::reverse(product.weight.sizes);
    std::ranges::reverse(product.weight.strides);
  }
  if (plain->bias) product.bias = broadcast_to(node(plain->bias), {input->sizes[0], product.weight.sizes[0]});
  return product;
}

std::optional<Product> as_product(const Graph& graph, const Op& op, size_t position, const Gpu& gpu) {
  if (op.is(ops::kPackedLinear)) return as_packed_product(graph, op, position, gpu);
  std::optional<Product> product = as_dense_product(graph, op, position);
  if (!product) return std::nullopt;
  product->uses_warpgroups = has_warpgroup_kernel(*product, gpu);
  return product->uses_warpgroups || has_fast_kernel(*product, gpu) ? product : std::nullopt;
}

bool suits_packed_kernel(const Value& input, const Gpu& gpu) {
  Expr rows = ops::extent(input, all_dims(input.rank() - 1));
  if (!rows.is_constant() || rows.value() == 0 || !input.size(-1).is_constant()) return false;
  if (!input.device().is_cuda()) return rows.value() <= kMaxPackedCpuRows;
  return input.size(-1).value() * item_size(input.dtype()) % kVectorBytes == 0 &&
         rows.value() <= most_rows(input.dtype(), gpu);
}

bool suits_packed_warpgroups(const Value& input, const Value& bias, const Gpu& gpu) {
  Expr rows = ops::extent(input, all_dims(input.rank() - 1));
  const Expr& depth = input.size(-1);
  return gpu.has_wgmma && input.device().is_cuda() && is_half(input.dtype()) && (!bias || bias.rank() <= 1) &&
         depth.is_constant() && depth.value() % kWarpgroupDepth == 0 && rows != 0 &&
         (!rows.is_constant() || rows.value() <= kMaxPackedWarpgroupRows);
}

bool suits_warpgroups(DType dtype, const Expr& rows, const Expr& columns, const Expr& depth, const Gpu& gpu) {
  auto is_within = [](const Expr& size, int64_t least, int64_t most) {
    return size.is_constant() && size.value() >= least && size.value() <= most;
  };
  if (!gpu.has_wgmma || !is_half(dtype) || !is_within(rows, kMaxTensorCoreRows + 1, kMaxWarpgroupRows) ||
      !is_within(columns, kLeastWarpgroupSide, 1 << 30) ||
      !is_within(depth, kLeastWarpgroupSide, kMaxWarpgroupDepthPerColumn * columns.value()) ||
      depth.value() % kWarpgroupDepth != 0) {
    return false;
  }
  // cuBLAS has only slow kernels for a result whose rows are not aligned.
  return columns.value() * depth.value() <= kMaxWarpgroupWeight ||
         columns.value() * item_size(dtype) % kVectorBytes != 0;
}

Trace open_outer_products(const Trace& trace, const Options& options) {
  if (!options.is_inference) return trace;
  Trace result = trace.without_ops();
  Builder b(result);
  for (const OpRef& op : trace.ops) {
    if (!is_outer_product(*op) || !options.enabled(op->result().device())) {
      b.append(op);
      continue;
    }
    b.at(*op);
    auto factor = [&](size_t side) { return ops::broadcast(b, op->args[side].tensor(), op->result().sizes()); };
    // A sum starts from zero, which turns -0 into 0.
    Op sum = b.draft(prims::kAdd, {b.emit_one(prims::kMul, {factor(0), factor(1)}), 0.0});
    sum.results = op->results;
    b.append(std::move(sum));
  }
  return result;
}

}  // namespace fulmen::kernels
