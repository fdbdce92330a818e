#include "passes/simplify/cse.h"

#include <algorithm>

#include "ops/prims.h"
#include "passes/autodiff/history.h"

namespace fulmen {
namespace {

struct SameComputation {
  size_t operator()(const OpRef& op) const { return op->args.hash() ^ std::hash<const void*>()(op->info); }
  // Layouts of symbolic sizes depend on what was known when each op was recorded.
  bool operator()(const OpRef& a, const OpRef& b) const {
    return a->info == b->info && a->args == b->args &&
           std::ranges::equal(a->results, b->results, same_layout, &Value::type, &Value::type);
  }
};

// An earlier value with the same elements as the op's result, if there is an obvious one.
Value unchanged_operand(const Op& op, const ValueMap<OpRef>& producers) {
  if (op.is(prims::kOverwrite)) return op.args[1].tensor();
  if (op.is(prims::kCopy) || op.is(prims::kDetach) || op.is(kLeaf)) return op.args[0].tensor();
  // Autodiff uses an empty slice's gradient only when there is no other, so what it reads may not have been saved.
  if (op.is(prims::kUpdateSlice) && op.args[1].tensor().numel() == 0) return op.args[0].tensor();
  if (op.is(prims::kPermute) && op.args[1].dims() == all_dims(op.result().rank())) return op.args[0].tensor();
  if (!op.is(prims::kConvert) && !op.is(prims::kReshape)) return {};
  const Value& operand = op.args[0].tensor();
  if (op.is(prims::kReshape) && operand.sizes() == op.result().sizes()) return operand;
  auto earlier = producers.find(operand);
  if (earlier == producers.end() || earlier->second->info != op.info) return {};
  const Value& original = earlier->second->args[0].tensor();
  bool is_round_trip = op.is(prims::kReshape)
                           ? original.sizes() == op.result().sizes()
                           : original.dtype() == op.result().dtype() && math_type(original.dtype()) == operand.dtype();
  return is_round_trip ? original : Value();
}

// A copy of a permuted copy is only a view, if it has come back to the layout of the original.
OpRef without_round_trip(const OpRef& op, const ValueMap<OpRef>& producers) {
  auto maker = [&](const Op* user, const OpInfo& info) -> const Op* {
    auto found = user != nullptr ? producers.find(user->args[0].tensor()) : producers.end();
    return found != producers.end() && found->second->is(info) ? found->second.get() : nullptr;
  };
  const Op* permute = op->is(prims::kCopy) ? maker(op.get(), prims::kPermute) : nullptr;
  const Op* first = maker(permute, prims::kCopy);
  if (first == nullptr || !producers.contains(first->args[0].tensor())) return op;
  Op view = *permute;
  view.args.positional[0] = first->args[0];
  view.results = op->results;
  return view.info->shape(view.args)[0] == op->result().type() ? std::make_shared<const Op>(std::move(view)) : op;
}

// PyTorch's kernels may choose their result's layout by the strides of dimensions of size 1. Attention's do not.
bool reads_every_stride(const Op& op) {
  return op.is(Family::kLibrary) && !op.info->shape && !op.info->target.empty() &&
         !op.info->target.starts_with("aten::_scaled_dot_product");
}

}  // namespace

Trace eliminate_common_subexpressions(const Trace& trace) {
  return eliminate_common_subexpressions(trace, trace.outputs);
}

Trace eliminate_common_subexpressions(const Trace& trace, const Values& results) {
  Rewriter rewriter(trace);
  std::unordered_set<OpRef, SameComputation, SameComputation> computed;
  ValueMap<OpRef> producers;
  ValueSet shown(results.begin(), results.end());
  ValueSet restrided;
  for (const OpRef& original : trace.ops) {
    // The value stays, as a view of what would have replaced it.
    auto with_own_strides = [&](const Value& value, const Value& same) {
      if (same.strides() == value.strides()) return same;
      Op view = rewriter.at(*original).draft(prims::kPermute, {same, all_dims(same.rank())});
      view.results = {value};
      if (restrided.insert(value).second) rewriter.at(*original).append(std::move(view));
      return value;
    };
    auto replace = [&](const Value& value, const Value& same) {
      rewriter.replace(value, shown.contains(value) ? with_own_strides(value, same) : same);
    };
    OpRef op = without_round_trip(rewriter.rebound(original), producers);
    if (op != original && reads_every_stride(*op)) {
      Op exact = *op;
      exact.args = original->args.with_tensors([&](const Value& x) { return with_own_strides(x, rewriter.lookup(x)); });
      op = std::make_shared<const Op>(std::move(exact));
    }
    if (Value same = unchanged_operand(*op, producers); same && same_layout(same.type(), op->result().type())) {
      replace(op->result(), same);
      continue;
    }
    if (!op->is_effectful()) {
      auto [first, is_new] = computed.insert(op);
      for (size_t i = 0; !is_new && i < op->results.size(); ++i) replace(op->results[i], (*first)->results[i]);
      if (!is_new) continue;
    }
    for (const Value& result : op->results) producers[result] = op;
    rewriter.at(*op).append(op);
  }
  return rewriter.finish();
}

}  // namespace fulmen
