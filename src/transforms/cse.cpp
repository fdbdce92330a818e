#include "transforms/cse.h"

#include <algorithm>

#include "ops/restride.h"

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
  if (op.is(prims::kCopy) || op.is(prims::kDetach)) return op.args[0].tensor();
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

// The values whose strides matter even along dimensions of size 1, since the caller or PyTorch's kernels see them.
ValueSet find_shown_layouts(const Trace& trace) {
  ValueSet shown(trace.outputs.begin(), trace.outputs.end());
  for (const OpRef& op : trace.ops) {
    bool is_opaque = op->is(Family::kLibrary) && !op->info->shape && !op->info->target.empty();
    if (!is_opaque || op->info->target.starts_with("aten::_scaled_dot_product")) continue;
    for (const Value& operand : op->args.tensors()) shown.insert(operand);
  }
  return shown;
}

}  // namespace

Trace eliminate_common_subexpressions(const Trace& trace) {
  Rewriter rewriter(trace);
  std::unordered_set<OpRef, SameComputation, SameComputation> computed;
  ValueMap<OpRef> producers;
  ValueSet shown = find_shown_layouts(trace);
  for (const OpRef& original : trace.ops) {
    auto replace = [&](const Value& value, const Value& same) {
      bool differs = shown.contains(value) && same.strides() != value.strides();
      rewriter.replace(value, differs ? ops::restride_ones(rewriter.at(*original), same, value.strides()) : same);
    };
    OpRef op = without_round_trip(rewriter.rebound(original), producers);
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
