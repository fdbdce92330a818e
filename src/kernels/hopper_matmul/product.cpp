#include "kernels/hopper_matmul/product.h"

#include <algorithm>

#include "kernels/hopper_matmul/epilogue.h"
#include "kernels/matmul/library.h"
#include "ops/matmul.h"
#include "symbolic/polynomial.h"

namespace fulmen::kernels {
namespace {

using Operand = Product::Operand;

const Node* node_of(const Graph& graph, const Value& value) { return value ? &graph[graph.find(value)] : nullptr; }

// Of its last two dimensions.
Operand operand_of(const Graph& graph, const Value& value, bool transposes = false) {
  Operand operand{{node_of(graph, value),
                   {value.size(-2), value.size(-1)},
                   {value.strides().end()[-2], value.strides().end()[-1]}}};
  if (value.rank() == 3 && value.size(0) != 1) operand.pitch = value.strides()[0];
  if (transposes) {
    std::ranges::reverse(operand.sizes);
    std::ranges::reverse(operand.strides);
  }
  return operand;
}

Product of_terms(const Graph& graph, const Op& op, const Values& lefts, const Values& rights) {
  Product product{};
  for (size_t term = 0; term < lefts.size(); ++term)
    product.terms.push_back({operand_of(graph, lefts[term]), operand_of(graph, rights[term], /*transposes=*/true)});
  product.result = {{node_of(graph, op.result()), {product.m(), product.n()}, {product.n(), 1}}};
  return product;
}

std::variant<Refusal, Product> of_stack(const Graph& graph, const Op& op, const ops::Matmul& matmul) {
  if (matmul.bias || matmul.is_scaled || op.result().dtype() != matmul.a.dtype() ||
      matmul.a.dtype() != matmul.b.dtype())
    return Refusal{"it is batched or grouped, and has a bias, a scale or several dtypes"};
  Product product = of_terms(graph, op, {matmul.a}, {matmul.b});
  Value ends = op.args.keyword("offs").tensor_or_none();
  if (!ends) {
    product.stacking = Stacking::kBatch;
    product.matrices = matmul.a.size(0);
    return product;
  }
  const auto& [a, b] = product.terms[0];
  bool divides_k = matmul.b.rank() == 2;
  if (matmul.a.rank() != 2 || (divides_k && (is_k_major(a) || is_k_major(b))))
    return Refusal{"its groups divide a contiguous dimension, or N"};
  if (!is_contiguous(ends.type()) || !is_fixed_side(ends.numel()) || ends.numel().value() > kMostGroups)
    return Refusal{cat("it has no dense list of up to ", kMostGroups, " groups")};
  product.stacking = divides_k ? Stacking::kGroupsOfK : Stacking::kGroupsOfM;
  product.matrices = ends.numel();
  product.group_ends = node_of(graph, ends);
  return product;
}

std::variant<Refusal, Product> of_op(const Graph& graph, const Op& op) {
  if (op.is(ops::kSumOfMatmuls)) {
    Product product = of_terms(graph, op, op.args[0].tensors(), op.args[1].tensors());
    if (Value bias = op.args[2].tensor_or_none())
      product.bias = {{node_of(graph, bias), product.result.sizes, {0, bias.strides()[0]}}};
    return product;
  }
  if (op.is(ops::kMatmulInParts)) {
    Product product = of_terms(graph, op, {op.args[0].tensor()}, {op.args[1].tensor()});
    product.stacking = Stacking::kPartsOfK;
    product.matrices = op.result().size(0);
    return product;
  }
  ops::Matmul matmul = ops::as_matmul(op).value();
  if (matmul.is_batched() || matmul.is_grouped) return of_stack(graph, op, matmul);
  std::variant<Refusal, Operands> found = find_operands(graph, op, 0);
  if (const auto* refusal = std::get_if<Refusal>(&found)) return *refusal;
  const Operands& plain = std::get<Operands>(found);
  return Product{.terms = {{{plain.a}, {plain.b}}}, .bias = {plain.bias}, .result = {plain.result}};
}

bool is_aligned(const Expr& elements) { return content(elements) % ops::kHalfAlignment == 0; }

bool is_readable(const Operand& operand) {
  return suits_tma(operand.sizes, operand.strides) && is_aligned(operand.view->offset) && is_aligned(operand.pitch);
}

}  // namespace

Product Product::columns(int64_t start, int64_t count) const {
  Product part = *this;
  for (Term& term : part.terms) {
    term.b.sizes[0] = count;
    term.b.shift = term.b.strides[0] * start;
  }
  part.bias.shift = part.result.shift = start;
  part.result.sizes[1] = count;
  return part;
}

bool is_product(const Op& op) { return op.is(ops::kMatmul) || op.is(ops::kSumOfMatmuls) || op.is(ops::kMatmulInParts); }

std::variant<Refusal, Product> find_product(const Site& site, size_t position) {
  const Op& op = *site.launches[position].op;
  std::variant<Refusal, Product> found = of_op(site.graph, op);
  auto* product = std::get_if<Product>(&found);
  if (product == nullptr) return found;
  product->position = position;
  product->library_time = library_time(op, site.target.gpu);
  if (std::optional<Refusal> refusal = limit_of(site, *product)) return *refusal;
  auto has_readable_operands = [](const Product::Term& term) { return is_readable(term.a) && is_readable(term.b); };
  if (!std::ranges::all_of(product->terms, has_readable_operands))
    return Refusal{"an operand's lines do not start at multiples of 16 bytes"};
  return found;
}

std::optional<Refusal> limit_of(const Site& site, const Product& product) {
  if (!site.target.gpu.has_wgmma || !site.target.gpu.has_tma) return Refusal{"the GPU lacks wgmma or TMA"};
  if (!is_half(product.dtype())) return Refusal{"the operands are not of a half type"};
  if (!product.windows && !is_contiguous(product.value().type())) return Refusal{"its result is not contiguous"};
  if (product.m().is_constant() && !is_fixed_side(product.m(), 2)) return Refusal{"M is below 2, or huge"};
  if (!is_fixed_side(product.n()) || product.n().value() % kEpilogueLanes != 0)
    return Refusal{cat("N is not a fixed multiple of ", kEpilogueLanes)};
  int64_t widest = product.n().value();
  for (const auto& [a, b] : product.terms) {
    const Expr& k = b.sizes[1];
    if (k.is_constant() ? !is_fixed_side(k, 2) : k.range().low < 1) return Refusal{"K may be below 2, or is huge"};
    if (!k.is_constant() && std::max(guess(product.m()), widest) < kPanelSide)
      return Refusal{cat("K is symbolic, and M and N are below ", kPanelSide)};
    if (k.is_constant()) widest = std::max(widest, k.value());
  }
  // No GPU has the memory for 2^31 such rows.
  if (!product.m().is_constant() && widest < kPanelSide)
    return Refusal{cat("M is symbolic, and N and K are below ", kPanelSide)};
  if (product.bias.view != nullptr && product.bias.strides != Shape{0, 1})
    return Refusal{"the bias is not a dense vector"};
  // Each block has a fixed share of the tiles, so one that waits for a collective's multiprocessor holds up the whole.
  if (site.has_collectives) return Refusal{"the program has collectives"};
  return std::nullopt;
}

// TMA takes lines that do not overlap, and that start at multiples of 16 bytes.
bool suits_tma(const Shape& sizes, const Shape& strides) {
  int along = strides[1] == 1 ? 1 : 0;
  const Expr& length = sizes[along];
  const Expr& stride = strides[1 - along];
  return strides[along] == 1 && is_fixed_side(length, 2) && is_fixed_side(stride, length.value()) && is_aligned(stride);
}

}  // namespace fulmen::kernels
