#include "transforms/restore_mutation.h"

#include "ops/prims.h"
#include "transforms/aliases.h"

namespace fulmen {

Trace restore_mutation(const Trace& trace) {
  Aliases aliases(trace);
  ValueMap<const Op*> made_by = producers(trace);
  ValueMap<int> uses;
  for (const OpRef& op : trace.ops) {
    for (const Value& operand : op->args.tensors()) ++uses[operand];
  }
  ValueSet returned;
  for (const Value& output : trace.outputs) returned.insert(aliases.root(output));

  std::unordered_map<const Op*, const OpInfo*> changes;  // Null drops the op.
  for (const OpRef& write : trace.ops) {
    if (!write->is(prims::kWrite)) continue;
    const Value& input = write->args[0].tensor();
    const Value& contents = write->args[1].tensor();
    if (!made_by.contains(contents) || returned.contains(contents) || uses[input] != 2) continue;
    const Op* update = made_by[contents];
    const OpInfo* in_place = update->is(prims::kUpdateSlice) ? &prims::kWriteSlice : update->info->in_place;
    if (in_place == nullptr || update->args[0] != Arg(input) || update->results.size() != 1) continue;
    changes[update] = in_place;
    changes[write.get()] = nullptr;
  }

  Trace result = trace.without_ops();
  for (const OpRef& op : trace.ops) {
    auto change = changes.find(op.get());
    if (change == changes.end()) {
      result.ops.push_back(op);
    } else if (change->second != nullptr) {
      Op update = *op;
      update.info = change->second;
      update.result_positions.clear();
      result.ops.push_back(std::make_shared<const Op>(std::move(update)));
    }
  }
  return result;
}

}  // namespace fulmen
