#include "passes/batching/batching_rules.h"

#include <algorithm>

#include "ops/accumulation.h"
#include "ops/cross_entropy.h"
#include "ops/known.h"
#include "ops/tensor.h"

namespace fulmen {
namespace {

using ops::aten;

// The operands of one op, each of which has the batch dimension or not.
struct Operands {
  Builder& b;
  const MappedOp& m;

  const Value& operator[](size_t position) const { return m.args[position].tensor(); }
  const Value& example(size_t position) const { return m.op.args[position].tensor(); }
  bool is_mapped(size_t position) const { return m.args[position] != m.op.args[position]; }
  bool maps_only(int tensor) const { return m.mapped == Dims{tensor}; }
  Shape result_sizes() const { return batched_sizes(m.batch.size, m.op.result()); }

  // The arguments, with the tensors that all examples share repeated for each.
  Args all_mapped() const {
    int index = 0;
    return m.args.with_tensors([&](const Value& x) {
      return std::ranges::count(m.mapped, index++) > 0 ? x : ops::broadcast(b, x, batched_sizes(m.batch.size, x));
    });
  }
};

Dims shifted(Dims dims) {
  for (int& dim : dims) ++dim;
  return dims;
}

Dims with_batch_first(const Dims& dims) {
  Dims all = shifted(dims);
  all.insert(all.begin(), 0);
  return all;
}

// Where a primitive has the dimension that it works along.
size_t dimension_position(const Op& op) { return op.is(prims::kUpdateSlice) ? 2 : 1; }

Value primitive(const Operands& x) {
  const Op& op = x.m.op;
  if (op.is(prims::kReshape)) return ops::reshape(x.b, x[0], x.result_sizes());
  Args args = x.all_mapped();
  if (op.is(prims::kExpand)) {
    args.positional[1] = x.result_sizes();
  } else if (op.is(prims::kPermute)) {
    args.positional[1] = with_batch_first(args[1].dims());
  } else if (op.is(prims::kCopy)) {
    args.positional[1] = dense_strides(x.result_sizes(), with_batch_first(memory_order(op.result().type())));
  } else if (op.is(Family::kReduction)) {
    args.positional[1] = shifted(args[1].dims());
  } else if (op.is(prims::kSlice) || op.is(Family::kMovement)) {
    Arg& dim = args.positional[dimension_position(op)];
    dim = dim.integer() + 1;
  }
  return x.b.emit_one(*op.info, std::move(args));
}

Value transposed(Builder& b, const Value& x) { return ops::transpose(b, x, x.rank() - 2, x.rank() - 1); }

// Merges the batch dimension with the next.
Value folded(Builder& b, const Value& x) {
  Shape sizes(x.sizes().begin() + 1, x.sizes().end());
  sizes[0] = sizes[0] * x.size(0);
  return ops::reshape(b, x, sizes);
}

// [batch, rows, inner] @ [inner, columns], as one product.
Value times_shared(Builder& b, const Value& left, const Value& right) {
  Value rows = b.emit_one(aten("mm"), {folded(b, left), right});
  return ops::reshape(b, rows, {left.size(0), left.size(1), right.size(1)});
}

// Of two matrices, at least one of which is a batch.
Value matrix_product(Builder& b, const Value& left, const Value& right) {
  // An outer product, as in the gradient of a weight for one example. This way it fuses with what reads it.
  if (left.size(-1) == 1) return ops::apply(b, prims::kMul, {left, right});
  if (right.rank() == 2) return times_shared(b, left, right);
  if (left.rank() == 2) return transposed(b, times_shared(b, transposed(b, right), transposed(b, left)));
  return b.emit_one(aten("bmm"), {left, right});
}

Value plus_bias(const Operands& x, const Value& product, size_t position) {
  if (x.m.args[position].is_none()) return product;
  Dims missing = x.is_mapped(position) ? shifted(all_dims(product.rank() - x[position].rank())) : Dims();
  return ops::apply(x.b, prims::kAdd, {product, ops::unsqueeze(x.b, x[position], missing)});
}

Values mm(const Operands& x) { return {matrix_product(x.b, x[0], x[1])}; }

Values addmm(const Operands& x) {
  bool is_shared = !x.is_mapped(1) && !x.is_mapped(2);
  Value product =
      is_shared ? ops::unsqueeze(x.b, x.b.emit_one(aten("mm"), {x[1], x[2]}), {0}) : matrix_product(x.b, x[1], x[2]);
  return {plus_bias(x, product, 0)};
}

Values bmm(const Operands& x) {
  Args args = x.all_mapped().with_tensors([&](const Value& operand) { return folded(x.b, operand); });
  return {ops::reshape(x.b, x.b.emit_one(aten("bmm"), args), x.result_sizes())};
}

Values linear(const Operands& x) {
  if (x.maps_only(0)) return x.b.emit(aten("linear"), x.m.args);
  if (!x.is_mapped(1)) {
    Value product = x.b.emit_one(aten("linear"), {x[0], x[1]});
    return {plus_bias(x, ops::broadcast(x.b, product, x.result_sizes()), 2)};
  }
  const Value& input = x.example(0);
  Shape rows = {ops::extent(input, all_dims(input.rank() - 1)), input.size(-1)};
  if (x.is_mapped(0)) rows.insert(rows.begin(), x.m.batch.size);
  Value product = matrix_product(x.b, ops::reshape(x.b, x[0], rows), transposed(x.b, x[1]));
  return {plus_bias(x, ops::reshape(x.b, product, x.result_sizes()), 2)};
}

// For (x, dim, ...).
Values along_dimension(const Operands& x) {
  Args args = x.m.args;
  if (int64_t dim = args[1].integer(); dim >= 0) args.positional[1] = dim + 1;
  return x.b.emit(*x.m.op.info, args);
}

Values cross_entropy(const Operands& x) {
  require(!x.is_mapped(2));
  Args all = x.all_mapped();
  Args args = x.m.args;
  for (size_t position : {0, 1}) args.positional[position] = folded(x.b, all[position].tensor());
  return {ops::reshape(x.b, x.b.emit_one(ops::kCrossEntropy, args), x.result_sizes())};
}

// For an op to which one more leading dimension of this tensor makes no difference.
template <int kTensor>
Values unchanged(const Operands& x) {
  require(x.maps_only(kTensor));
  return x.b.emit(*x.m.op.info, x.m.args);
}

bool is_pointwise(const Op& op) {
  auto is_uniform = [](const Value& value) { return value.numel() == 1; };
  if (op.is(Family::kComposite)) return std::ranges::all_of(op.body, [](const OpRef& in) { return is_pointwise(*in); });
  return op.is(Family::kElementwise) || op.is(prims::kFull) ||
         (op.is(Family::kView) && is_uniform(op.args[0].tensor()));
}

Values pointwise(const Operands& x) {
  for (const Value& operand : x.m.op.args.tensors()) require(operand.sizes() == x.m.op.result().sizes());
  return x.b.emit(*x.m.op.info, x.all_mapped());
}

using Rule = Values (*)(const Operands&);

// A composite with a derivative rule has to stay whole, or its gradient would be that of its body.
Rule known_rule(const Op& op) {
  static const std::unordered_map<const OpInfo*, Rule> kRules = {
      {&aten("mm"), mm},
      {&aten("addmm"), addmm},
      {&aten("bmm"), bmm},
      {&aten("linear"), linear},
      {&aten("_softmax"), along_dimension},
      {&aten("_safe_softmax"), along_dimension},
      {&aten("_log_softmax"), along_dimension},
      {&aten("cumprod"), along_dimension},
      {&aten("logcumsumexp"), along_dimension},
      {&prims::kPrefixScan, along_dimension},
      {&ops::kCrossEntropy, cross_entropy},
      {&aten("native_layer_norm"), unchanged<0>},
      {&aten("_fused_rms_norm"), unchanged<0>},
      {&aten("embedding"), unchanged<1>},
  };
  if (auto found = kRules.find(op.info); found != kRules.end()) return found->second;
  return op.info->decompose && op.info->derivative && op.result().numel() != 1 && is_pointwise(op) ? pointwise
                                                                                                   : nullptr;
}

}  // namespace

std::optional<Values> apply_batching_rule(Builder& b, const MappedOp& mapped) {
  const Op& op = mapped.op;
  if (!op.is(Family::kLibrary) && !op.is(Family::kComposite)) return Values{primitive({b, mapped})};
  Rule rule = known_rule(op);
  if (rule == nullptr) return std::nullopt;
  auto is_batch_of = [&](const Value& result, const Value& example) {
    return result.dtype() == example.dtype() && result.sizes() == batched_sizes(mapped.batch.size, example);
  };
  Values results;
  try {
    std::vector<OpRef> ops = b.collect([&] { results = rule({b, mapped}); });
    require(std::ranges::equal(results, op.results, is_batch_of));
    for (const OpRef& made : ops) b.append(made);
  } catch (const Declined&) {
    return std::nullopt;
  }
  return results;
}

}  // namespace fulmen
