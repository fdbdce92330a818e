#include "passes/losses/projection.h"

#include <algorithm>

#include "ops/matmul.h"
#include "ops/tensor.h"

namespace fulmen {
namespace {

using namespace ops;

Args without_tensors(const Args& args) {
  return args.with_tensors([](const Value&) { return Value(); });
}

std::optional<Projection> of_product(const Op& op, const Matmul& product, int class_dim) {
  const Value& bias = product.bias;
  if (class_dim != op.result().rank() - 1 || (bias && bias.sizes() != Shape{op.result().size(-1)})) return std::nullopt;
  return Projection{.product = &op, .bias = bias, .features = [x = product.a](Builder&) { return x; }};
}

// The dimension of a view's operand that becomes `dim` whole, or -1.
int source_dim(const Op& view, int dim) {
  if (view.is(prims::kPermute)) return view.args[1].dims()[dim];
  if (view.is(prims::kSlice)) return view.args[1] == Arg(dim) ? -1 : dim;
  const Value& source = view.args[0].tensor();
  for (int found = 0; view.is(prims::kReshape) && found < source.rank(); ++found) {
    if (source.size(found) == view.result().size(dim) &&
        extent(source, all_dims(found)) == extent(view.result(), all_dims(dim)))
      return found;
  }
  return -1;
}

}  // namespace

Value Projection::stored_weight() const { return as_plain_matmul(*product)->b; }

Value Projection::weight(Builder& b) const {
  return as_plain_matmul(*product)->is_transposed ? stored_weight() : transpose(b, stored_weight(), 0, 1);
}

Expr Projection::width() const { return as_plain_matmul(*product)->k(); }

std::optional<Projection> ProjectionFinder::find(const Value& logits, int class_dim) const {
  const Op* op = uses_.private_producer(logits);
  if (op == nullptr || op->checkpoint != 0 || !is_floating(logits.dtype())) return std::nullopt;
  if (std::optional<Matmul> product = as_plain_matmul(*op)) return of_product(*op, *product, class_dim);
  if (op->is(prims::kCat)) return of_join(*op, class_dim);
  if (op->is(Family::kView)) return of_view(*op, class_dim);
  if (!op->is(Family::kElementwise)) return std::nullopt;
  Values operands = op->args.tensors();
  if (operands.size() > 1) return op->is(prims::kAdd) ? of_biased(*op, class_dim) : std::nullopt;
  std::optional<Projection> found = of_operand(*op, operands[0], class_dim);
  if (found && !op->is(prims::kCopy)) found->activation.push_back(op);
  return found;
}

std::optional<Projection> ProjectionFinder::of_operand(const Op& op, const Value& operand, int class_dim) const {
  return active_.contains(operand) == active_.contains(op.result()) ? find(operand, class_dim) : std::nullopt;
}

std::optional<Projection> ProjectionFinder::of_view(const Op& view, int class_dim) const {
  int dim = source_dim(view, class_dim);
  std::optional<Projection> found = dim < 0 ? std::nullopt : of_operand(view, view.args[0].tensor(), dim);
  if (!found) return found;
  Shape sizes = view.result().sizes();
  sizes[class_dim] = found->width();
  found->features = [&view, sizes, earlier = found->features](Builder& b) {
    Value x = earlier(b);
    if (view.is(prims::kReshape)) return reshape(b, x, sizes);
    return b.emit_one(*view.info, view.args.with_tensors([&](const Value&) { return x; }));
  };
  return found;
}

std::optional<Projection> ProjectionFinder::of_join(const Op& join, int class_dim) const {
  if (join.args[1] == Arg(class_dim)) return std::nullopt;
  std::vector<Projection> parts;
  for (const Value& operand : join.args[0].tensors()) {
    std::optional<Projection> part = of_operand(join, operand, class_dim);
    if (!part || (!parts.empty() && !are_alike(parts[0], *part))) return std::nullopt;
    parts.push_back(*part);
  }
  Projection joined = parts[0];
  joined.features = [&join, parts](Builder& b) {
    Values features;
    for (const Projection& part : parts) features.push_back(part.features(b));
    return b.emit_one(prims::kCat, {features, join.args[1]});
  };
  return joined;
}

std::optional<Projection> ProjectionFinder::of_biased(const Op& add, int class_dim) const {
  Value bias = add.args[1].tensor();
  for (const OpInfo* view : {&prims::kExpand, &prims::kReshape}) {
    const Op* op = uses_.producer(bias);
    if (op == nullptr || !op->is(*view) || op->no_grad != add.no_grad) return std::nullopt;
    bias = op->args[0].tensor();
    if (bias.rank() == 0 || bias.size(-1) != add.result().size(-1) || bias.numel() != bias.size(-1))
      return std::nullopt;
  }
  if (bias.rank() != 1 || class_dim != add.result().rank() - 1) return std::nullopt;
  std::optional<Projection> found = of_operand(add, add.args[0].tensor(), class_dim);
  if (!found || found->bias || !found->activation.empty()) return std::nullopt;
  found->bias = bias;
  return found;
}

// Autocast and `weight.t()` make a new value for each use of a weight.
bool ProjectionFinder::is_same(const Value& a, const Value& b) const {
  if (a == b) return true;
  const Op* first = uses_.producer(a);
  const Op* second = uses_.producer(b);
  return first != nullptr && second != nullptr && (first->is(prims::kConvert) || first->is(Family::kView)) &&
         first->info == second->info && first->no_grad == second->no_grad &&
         without_tensors(first->args) == without_tensors(second->args) &&
         is_same(first->args[0].tensor(), second->args[0].tensor());
}

bool ProjectionFinder::are_alike(const Projection& a, const Projection& b) const {
  auto is_same_op = [](const Op* first, const Op* second) {
    return first->info == second->info && without_tensors(first->args) == without_tensors(second->args);
  };
  return as_plain_matmul(*a.product)->is_transposed == as_plain_matmul(*b.product)->is_transposed &&
         is_same(a.stored_weight(), b.stored_weight()) && is_same(a.bias, b.bias) &&
         std::ranges::equal(a.activation, b.activation, is_same_op);
}

}  // namespace fulmen
