#include "passes/autodiff/inline_backward.h"

#include <algorithm>
#include <utility>

#include "ops/tensor.h"
#include "passes/autodiff/autodiff.h"
#include "passes/autodiff/derivatives.h"
#include "passes/autodiff/history.h"
#include "passes/memory/memory_budget.h"
#include "passes/simplify/dce.h"

namespace fulmen {
namespace {

std::vector<TensorType> no_results(const Args& /*args*/) { return {}; }

// Each gradient is laid out and accumulated as soon as it is complete, which frees its parts.
// A profile shows the ops of a backward pass in the ranges around its call.
OpRef in_block_of(const Op& call, const OpRef& op) {
  if (op->line.block == call.line.block) return op;
  Op moved = *op;
  moved.line.block = call.line.block;
  for (OpRef& inner : moved.body) inner = in_block_of(call, inner);
  return std::make_shared<const Op>(std::move(moved));
}

void append_backward(Builder& b, const Trace& opened, const Op& call, const Formula& formula) {
  Values roots = call.args[0].tensors();
  Values targets = before_overwrites(opened, call.args[2].tensors());
  Values earlier = call.args[3].tensors();
  History history(opened, roots, targets);
  Trace forward{.inputs = targets, .ops = history.ops, .outputs = roots, .next_name = opened.next_name};
  Trace reverse = open_for_autodiff(differentiate(forward, history.active, call.args[1].tensors(), formula));

  std::vector<bool> is_finished(targets.size());
  auto finish = [&](size_t i) {
    const Value& result = call.results[i];
    Value gradient = reverse.outputs[i] ? reverse.outputs[i] : ops::full_like(b, result, 0);
    if (earlier[i]) gradient = ops::apply(b, prims::kAdd, {earlier[i], gradient});
    Op copy = b.draft(prims::kCopy, {gradient, result.strides()});
    copy.results = {result};
    b.append(std::move(copy));
    is_finished[i] = true;
  };
  ValueMap<std::vector<size_t>> completes;
  for (size_t i = 0; i < targets.size(); ++i) completes[reverse.outputs[i]].push_back(i);

  b.at(call).emit(kBeginBackward, {Values()});
  for (const OpRef& op : with_grad_mode(reverse.ops, false)) {
    b.append(in_block_of(call, op));
    for (const Value& result : op->results) std::ranges::for_each(completes[result], finish);
  }
  for (size_t i = 0; i < targets.size(); ++i) {
    if (!is_finished[i]) finish(i);
  }
  b.emit(kEndBackward, {call.results});
}

// A copy of an op that defines new values, which `renamed` then has.
OpRef repeated(Builder& b, const Op& op, ValueMap<Value>& renamed, const ValueSet& defined) {
  auto lookup = [&](const Value& value) { return renamed.contains(value) ? renamed[value] : value; };
  Op again = op;
  again.args = op.args.with_tensors(lookup);
  for (Value& result : again.results) {
    if (defined.contains(result)) renamed[result] = b.new_value(result.type());
    result = lookup(result);
  }
  for (OpRef& inner : again.body) inner = repeated(b, *inner, renamed, {});
  std::ranges::transform(again.constant_results, again.constant_results.begin(), lookup);
  return std::make_shared<const Op>(std::move(again));
}

// `joint.forward` has the ops since the last pass, which have been appended.
void append_with_recomputation(Builder& b, JointTrace joint, const Op& end, const ValueSet& kept,
                               std::optional<double> memory_budget) {
  joint.backward.outputs = end.args.tensors();
  joint.forward.outputs = free_values(joint.backward);
  joint.forward.inputs = free_values(joint.forward);
  joint.forward.outputs.clear();  // Or the cut would take them to be in memory anyway.
  Values saved = choose_saved_values_within(joint, {}, kept, memory_budget);
  b.at(end).emit(kBeginBackward, {saved});

  ValueSet defined;
  for (const OpRef& op : joint.forward.ops) defined.insert(op->results.begin(), op->results.end());
  Trace closed = close_backward(joint, saved);
  closed.ops.push_back(std::make_shared<const Op>(end));
  ValueMap<Value> renamed;
  for (const OpRef& op : closed.ops) b.append(repeated(b, *op, renamed, defined));
}

}  // namespace

const OpInfo kBeginBackward = {.module = "prims", .name = "begin_backward", .effects = kExternal, .shape = no_results};
const OpInfo kEndBackward = {.module = "prims", .name = "end_backward", .effects = kExternal, .shape = no_results};

bool calls_backward(const Trace& trace) {
  return std::ranges::any_of(trace.ops, [](const OpRef& op) { return op->is(kGradients) || is_barrier(*op); });
}

ValueSet gradient_targets(const Trace& trace) {
  ValueSet targets;
  for (const OpRef& op : trace.ops) {
    if (!op->is(kGradients)) continue;
    for (const Value& target : before_overwrites(open_for_autodiff(trace), op->args[2].tensors()))
      targets.insert(target);
  }
  return targets;
}

Trace inline_backward(const Trace& trace, const Formula& pytorch_formula) {
  Trace opened = open_for_autodiff(trace);
  Trace result = trace.without_ops();
  Builder b(result);
  for (const OpRef& op : opened.ops) {
    op->is(kGradients) ? append_backward(b, opened, *op, pytorch_formula) : b.append(op);
  }
  return result;
}

Trace recompute_in_backward(const Trace& trace, const ValueSet& kept, std::optional<double> memory_budget) {
  Trace result = trace.without_ops();
  Builder b(result);
  JointTrace joint{b.scratch_trace(), b.scratch_trace()};
  bool is_inside = false;
  for (const OpRef& op : trace.ops) {
    if (is_barrier(*op)) {
      is_inside = op->is(kBeginBackward);
      if (!is_inside)
        append_with_recomputation(b, std::exchange(joint, {b.scratch_trace(), b.scratch_trace()}), *op, kept,
                                  memory_budget);
    } else if (is_inside) {
      joint.backward.ops.push_back(op);
    } else {
      joint.forward.ops.push_back(op);
      b.append(op);
    }
  }
  return eliminate_dead_code(result);
}

}  // namespace fulmen
