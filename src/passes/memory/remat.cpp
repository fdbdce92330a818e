#include "passes/memory/remat.h"

#include <algorithm>

#include "base/error.h"
#include "ir/builder.h"
#include "ops/prims.h"
#include "passes/aliases.h"
#include "passes/matmul/canonicalize.h"
#include "passes/memory/recomputation.h"
#include "passes/simplify/cse.h"
#include "passes/simplify/dce.h"
#include "passes/simplify/flatten.h"
#include "passes/simplify/invert_permutations.h"

namespace fulmen {
namespace {

// An activation is recomputed by the kernel that takes its gradient. A norm's result would need a kernel of its own,
// so where a library needs it in both passes, it is kept.
void keep_normalized_operands(const JointTrace& joint, ValueSet& cheap) {
  Trace both = joint.forward;
  both.ops.insert(both.ops.end(), joint.backward.ops.begin(), joint.backward.ops.end());
  Aliases aliases(both);
  ValueSet in_forward = library_operands(joint.forward, aliases);
  ValueSet in_backward = library_operands(joint.backward, aliases);
  ValueSet normalized;
  for (const OpRef& op : joint.forward.ops) {
    if (op->is(Family::kLibrary) || op->results.empty()) continue;
    auto is_normalized = [&](const Value& operand) { return normalized.contains(operand); };
    if (!op->is(Family::kReduction) && std::ranges::none_of(op->args.tensors(), is_normalized)) continue;
    normalized.insert(op->result());
    if (op->checkpoint != 0 || !in_forward.contains(op->result()) || !in_backward.contains(op->result())) continue;
    // What was only widened is kept as it was before, in half the memory.
    bool widens =
        op->is(prims::kConvert) && is_half(op->args[0].tensor().dtype()) && op->result().dtype() == DType::kF32;
    cheap.erase(widens ? op->args[0].tensor() : op->result());
  }
}

}  // namespace

JointTrace join_traces(const Trace& forward, const Trace& backward) {
  Trace both = flatten(forward);
  Trace reverse = canonicalize_matmuls(flatten(backward));
  std::erase(reverse.outputs, Value());
  JointTrace joint{eliminate_common_subexpressions(both), reverse.without_ops()};
  both.ops.insert(both.ops.end(), reverse.ops.begin(), reverse.ops.end());
  both.outputs = reverse.outputs;
  both = invert_permutations(eliminate_common_subexpressions(both, forward.outputs), joint.forward.ops.size());
  joint.backward.ops.assign(both.ops.begin() + std::ssize(joint.forward.ops), both.ops.end());
  joint.backward.outputs = both.outputs;
  joint.backward = eliminate_dead_code(joint.backward);
  return joint;
}

Values choose_saved_values(const JointTrace& joint, const ValueSet& copied, const ValueSet& kept) {
  ValueSet cheap = cheap_values(joint.forward, kept);
  keep_normalized_operands(joint, cheap);
  return cheapest_cut(joint, copied, cheap, {});
}

Trace close_backward(const JointTrace& joint, const Values& saved) {
  Trace closed = joint.backward.without_ops();
  closed.inputs.insert(closed.inputs.begin(), saved.begin(), saved.end());
  ValueSet available(closed.inputs.begin(), closed.inputs.end());
  ValueMap<OpRef> forward_ops;
  for (const OpRef& op : joint.forward.ops) {
    for (const Value& result : op->results) forward_ops[result] = op;
    if (op->is(prims::kFull)) available.erase(op->result());  // It may be freed, or overwritten, and costs nothing.
  }
  Builder b(closed);
  for (Value& input : closed.inputs) {
    if (!available.contains(input)) input = b.new_value(input.type());
  }
  auto append = [&](const OpRef& op) {
    Op again = *op;
    for (Value& result : again.results) {
      if (!available.insert(result).second) result = b.new_value(result.type());  // Saved, unlike its siblings.
    }
    b.append(std::move(again));
  };
  auto recompute = [&](Values pending) {
    while (!pending.empty()) {
      Value value = pending.back();
      if (available.contains(value)) {
        pending.pop_back();
        continue;
      }
      const OpRef& op = forward_ops[value];
      FULMEN_CHECK(op && !op->is_effectful(), "backward needs ", value.name(), ", which was not saved");
      size_t before = pending.size();
      for (const Value& operand : op->args.tensors()) {
        if (!available.contains(operand)) pending.push_back(operand);
      }
      if (pending.size() == before) append(op);
    }
  };
  for (const OpRef& op : joint.backward.ops) {
    recompute(op->args.tensors());
    append(op);
  }
  recompute(closed.outputs);
  return closed;
}

}  // namespace fulmen
