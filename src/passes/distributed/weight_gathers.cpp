#include "passes/distributed/weight_gathers.h"

#include <algorithm>

#include "ops/collectives.h"
#include "passes/simplify/flatten.h"

namespace fulmen {

Trace merge_weight_gathers(const Trace& trace) {
  Rewriter rewriter(trace);
  ValueMap<std::vector<OpRef>> readers;
  for (const OpRef& original : trace.ops) {
    OpRef op = rewriter.rebound(original);
    if (collectives::is_collective(*op)) {
      std::vector<OpRef>& earlier = readers[op->args[0].tensor()];
      auto same = std::ranges::find_if(earlier, [&](const OpRef& other) {
        return other->info == op->info && other->args == op->args && other->no_grad == op->no_grad;
      });
      if (same != earlier.end()) {
        rewriter.replace(op->result(), (*same)->result());
        continue;
      }
      earlier.push_back(op);
    }
    rewriter.at(*op).append(op);
  }
  return rewriter.finish();
}

Trace keep_last_weight(const Trace& trace) {
  ValueMap<const Op*> gathers;  // For each weight, and for its views and casts.
  const Op* last = nullptr;
  for (const OpRef& op : flatten(trace).ops) {
    if (collectives::is_gathered_again(*op)) gathers[op->result()] = op.get();
    Values operands = op->args.tensors();
    for (const Value& operand : operands) {
      auto found = gathers.find(operand);
      if (found == gathers.end()) continue;
      const Op* gather = found->second;
      if (operands.size() == 1 && op->results.size() == 1) {
        gathers[op->result()] = gather;
      } else if (op->is(Family::kLibrary)) {
        last = gather;
      }
    }
  }
  Trace result = trace;
  for (OpRef& op : result.ops) {
    if (op.get() != last) continue;
    Op kept = *op;
    kept.args.positional[collectives::kAgain] = false;
    op = std::make_shared<const Op>(std::move(kept));
  }
  return result;
}

}  // namespace fulmen
