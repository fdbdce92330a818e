#include "transforms/remat.h"

#include "base/error.h"
#include "ir/builder.h"
#include "transforms/cse.h"
#include "transforms/dce.h"
#include "transforms/flatten.h"
#include "transforms/recomputation.h"

namespace fulmen {

JointTrace join_traces(const Trace& forward, const Trace& backward) {
  Trace both = flatten(forward);
  Trace reverse = flatten(backward);
  std::erase(reverse.outputs, Value());
  JointTrace joint{eliminate_common_subexpressions(both), reverse.without_ops()};
  both.ops.insert(both.ops.end(), reverse.ops.begin(), reverse.ops.end());
  both.outputs = reverse.outputs;
  both = eliminate_common_subexpressions(both);
  joint.backward.ops.assign(both.ops.begin() + std::ssize(joint.forward.ops), both.ops.end());
  joint.backward.outputs = both.outputs;
  joint.backward = eliminate_dead_code(joint.backward);
  return joint;
}

Values choose_saved_values(const JointTrace& joint, const ValueSet& copied) {
  return cheapest_cut(joint, copied, cheap_values(joint.forward), {});
}

Trace close_backward(const JointTrace& joint, const Values& saved) {
  Trace closed = joint.backward.without_ops();
  closed.inputs.insert(closed.inputs.begin(), saved.begin(), saved.end());
  ValueSet available(closed.inputs.begin(), closed.inputs.end());
  ValueMap<OpRef> forward_ops;
  for (const OpRef& op : joint.forward.ops) {
    for (const Value& result : op->results) forward_ops[result] = op;
  }
  Builder b(closed);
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
