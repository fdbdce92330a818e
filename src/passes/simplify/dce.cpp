#include "passes/simplify/dce.h"

#include <algorithm>

namespace fulmen {

Trace eliminate_dead_code(const Trace& trace) {
  Trace live = trace.without_ops();
  ValueSet needed(trace.outputs.begin(), trace.outputs.end());
  auto is_needed = [&](const Value& value) { return needed.contains(value); };
  for (auto op = trace.ops.rbegin(); op != trace.ops.rend(); ++op) {
    if (std::ranges::none_of((*op)->results, is_needed) && !(*op)->is_effectful()) continue;
    for (const Value& operand : (*op)->args.tensors()) needed.insert(operand);
    live.ops.push_back(*op);
  }
  std::reverse(live.ops.begin(), live.ops.end());
  return live;
}

}  // namespace fulmen
