#include "passes/aliases.h"

#include <algorithm>

namespace fulmen {

Aliases::Aliases(const Trace& trace) {
  for (const OpRef& op : trace.ops) add(op);
}

void Aliases::add(const OpRef& op) {
  if (is_view(*op)) views_[op->result()] = {op, root(op->args[0].tensor())};
  if (!op->is(Family::kComposite)) return;
  for (const OpRef& inner : op->body) add(inner);
}

const OpRef& Aliases::view_op(const Value& value) const {
  static const OpRef kNone;
  auto found = views_.find(value);
  return found == views_.end() ? kNone : found->second.op;
}

Value Aliases::root(const Value& value) const {
  auto found = views_.find(value);
  return found == views_.end() ? value : found->second.root;
}

std::vector<OpRef> Aliases::path(const Value& value) const {
  std::vector<OpRef> ops;
  for (OpRef view = view_op(value); view; view = view_op(view->args[0].tensor())) ops.push_back(view);
  std::reverse(ops.begin(), ops.end());
  return ops;
}

ValueSet library_operands(const Trace& trace, const Aliases& aliases) {
  ValueSet operands;
  for (const OpRef& op : trace.ops) {
    if (!op->is(Family::kLibrary)) continue;
    for (const Value& operand : op->args.tensors()) operands.insert(aliases.root(operand));
  }
  return operands;
}

ValueSet needed_in_memory(const Trace& trace, const Aliases& aliases) {
  ValueSet needed = library_operands(trace, aliases);
  for (const Value& output : trace.outputs) needed.insert(aliases.root(output));
  return needed;
}

}  // namespace fulmen
