#include "passes/autodiff/recovery.h"

#include <algorithm>

#include "ops/prims.h"
#include "passes/simplify/cse.h"
#include "passes/simplify/flatten.h"

namespace fulmen {

Recovery::Recovery(const Trace& forward) {
  Trace flat = flatten(forward);
  flat.outputs = flat.inputs;
  for (const OpRef& op : flat.ops) std::ranges::copy(op->results, std::back_inserter(flat.outputs));
  Trace simplified = eliminate_common_subexpressions(flat, forward.outputs);
  for (size_t i = 0; i < flat.outputs.size(); ++i) merged_.emplace(flat.outputs[i], simplified.outputs[i]);
  ops_ = std::move(simplified.ops);
  std::erase_if(ops_, [](const OpRef& op) { return op->is_effectful(); });
  for (const OpRef& op : ops_) {
    if (op->is(prims::kCopy)) originals_.emplace(op->result(), op->args[0].tensor());
  }
}

Value Recovery::original(const Value& copy) const {
  auto found = originals_.find(copy);
  return found == originals_.end() ? Value() : found->second;
}

Value Recovery::merged(const Value& value) const {
  auto found = merged_.find(value);
  return found == merged_.end() ? Value() : found->second;
}

ValueSet Recovery::reach(ValueSet known) const {
  auto is_known = [&](const Value& value) { return known.contains(value); };
  for (const OpRef& op : ops_) {
    if (std::ranges::all_of(op->args.tensors(), is_known)) known.insert(op->results.begin(), op->results.end());
  }
  for (const auto& [value, merged] : merged_) {
    if (known.contains(merged)) known.insert(value);
  }
  return known;
}

std::vector<OpRef> Recovery::ops_towards(const Value& value, const std::function<bool(const Value&)>& is_known) const {
  std::vector<OpRef> ops;
  ValueSet needed = {merged(value)};
  auto is_missing = [&](const Value& result) { return needed.contains(result) && !is_known(result); };
  for (auto op = ops_.rbegin(); op != ops_.rend(); ++op) {
    if (std::ranges::none_of((*op)->results, is_missing)) continue;
    for (const Value& operand : (*op)->args.tensors()) needed.insert(operand);
    ops.push_back(*op);
  }
  std::ranges::reverse(ops);
  return ops;
}

}  // namespace fulmen
