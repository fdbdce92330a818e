#include "passes/mutation/gather_updates.h"

#include <algorithm>

#include "ops/prims.h"

namespace fulmen {

Trace gather_updates(const Trace& trace) {
  ValueSet written;
  ValueSet read_by_updates;
  ValueSet read_by_others;
  ValueMap<OpRef> waiting;  // The ops that only updates need.
  for (auto op = trace.ops.rbegin(); op != trace.ops.rend(); ++op) {
    if ((*op)->is(prims::kWrite)) {
      written.insert((*op)->args[1].tensor());
      continue;
    }
    bool is_update = (*op)->is(Family::kElementwise) || (*op)->is(Family::kView) || (*op)->is(prims::kFull);
    is_update = is_update && !read_by_others.contains((*op)->result()) &&
                (written.contains((*op)->result()) || read_by_updates.contains((*op)->result()));
    if (is_update && read_by_updates.contains((*op)->result())) waiting[(*op)->result()] = *op;
    for (const Value& operand : (*op)->args.tensors()) (is_update ? read_by_updates : read_by_others).insert(operand);
  }
  if (written.size() < 2) return trace;

  Trace result = trace.without_ops();
  for (const OpRef& op : trace.ops) {
    if (!op->results.empty() && waiting.contains(op->result())) continue;
    for (std::vector<OpRef> pending = {op}; !pending.empty();) {
      Values operands = pending.back()->args.tensors();
      auto missing = std::ranges::find_if(operands, [&](const Value& operand) { return waiting.contains(operand); });
      if (missing == operands.end()) {
        result.ops.push_back(std::move(pending.back()));
        pending.pop_back();
      } else {
        pending.push_back(std::move(waiting.extract(*missing).mapped()));
      }
    }
  }
  return result;
}

}  // namespace fulmen
