#include "kernels/matmul/operands.h"

#include <algorithm>

#include "ops/matmul.h"
#include "ops/precision/unpack.h"

namespace fulmen::kernels {
namespace {

constexpr int64_t kLongestSide = 1 << 30;

const Node* node_of(const Graph& graph, const Value& value) { return value ? &graph[graph.find(value)] : nullptr; }

std::optional<Matrix> as_rows(const Node& x) {
  Shape sizes = {product(Shape(x.sizes.begin(), x.sizes.end() - 1)), x.sizes.back()};
  std::optional<Shape> strides = view_strides(x.value.type(), sizes);
  if (!strides) return std::nullopt;
  return Matrix{&x, sizes, {sizes[0] == 1 ? 0 : (*strides)[0], (*strides)[1]}};
}

Matrix broadcast_to(const Node* x, const Shape& sizes) {
  Matrix matrix{x, sizes, {0, 0}};
  for (int back = 1; x != nullptr && back <= x->value.rank(); ++back) {
    if (x->value.size(-back) != 1) matrix.strides[2 - back] = x->value.strides()[x->value.rank() - back];
  }
  return matrix;
}

// Adds the other operands to those of `matmul`, which has its b.
std::variant<Refusal, Operands> complete(Operands matmul, const Graph& graph, const Value& a, const Value& bias,
                                         const Value& result) {
  std::optional<Matrix> rows = as_rows(*node_of(graph, a));
  if (!rows) return Refusal{"the rows of its input are not evenly spaced"};
  if (!is_contiguous(result.type())) return Refusal{"its result is not contiguous"};
  matmul.a = *rows;
  matmul.result = {node_of(graph, result), {matmul.m(), matmul.n()}, {matmul.n(), 1}};
  matmul.bias = broadcast_to(node_of(graph, bias), matmul.result.sizes);
  return matmul;
}

}  // namespace

bool is_fixed_side(const Expr& size, int64_t least) {
  return size.is_constant() && size.value() >= least && size.value() < kLongestSide;
}

bool is_matmul(const Op& op) { return op.is(ops::kMatmul) || op.is(ops::kPackedLinear); }

std::variant<Refusal, Operands> find_operands(const Graph& graph, const Op& op, size_t position) {
  std::optional<ops::Matmul> dense = ops::as_matmul(op);
  if (!dense) {
    ops::PackedMatrix weight(op.args);
    Operands matmul{.position = position,
                    .b = {node_of(graph, weight.codes), {weight.rows, weight.depth}, {weight.codes.size(1), 1}},
                    .scales = {node_of(graph, weight.scales)},
                    .factor = {node_of(graph, weight.factor)},
                    .packing = weight.packing};
    constexpr size_t kInput = ops::PackedMatrix::kArguments;
    return complete(matmul, graph, op.args[kInput].tensor(), op.args[kInput + 1].tensor_or_none(), op.result());
  }
  if (dense->is_batched() || dense->is_grouped) return Refusal{"the matmul is batched or grouped"};
  if (!dense->is_ordinary) return Refusal{"the matmul is scaled, or not of one floating dtype"};
  const Node* b = node_of(graph, dense->b);
  Operands matmul{.position = position, .b = {b, b->sizes, b->value.strides()}};
  if (!dense->is_transposed) {
    std::ranges::reverse(matmul.b.sizes);
    std::ranges::reverse(matmul.b.strides);
  }
  return complete(matmul, graph, dense->a, dense->bias, op.result());
}

Answer MatmulTemplate::propose(const Site& site) const {
  std::variant<Refusal, Operands> found = find_operands(site.graph, site.op(), site.position);
  if (const auto* refusal = std::get_if<Refusal>(&found)) return *refusal;
  return propose_for(site, std::get<Operands>(found));
}

}  // namespace fulmen::kernels
