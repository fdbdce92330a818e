#include "passes/matmul/canonicalize.h"

#include "ops/matmul.h"

namespace fulmen {
namespace {

// `replacement` gives null for an op that stays, whose body is then searched. False if nothing was replaced.
bool replace_ops(std::vector<OpRef>& ops, OpRef (*replacement)(const OpRef&)) {
  bool has_changed = false;
  for (OpRef& op : ops) {
    OpRef changed = replacement(op);
    if (std::vector<OpRef> body = op->body; !changed && !op->is(ops::kMatmul) && replace_ops(body, replacement)) {
      Op whole = *op;
      whole.body = std::move(body);
      changed = std::make_shared<const Op>(std::move(whole));
    }
    has_changed |= changed != nullptr;
    if (changed) op = std::move(changed);
  }
  return has_changed;
}

OpRef opened(const OpRef& op) {
  return op->is(ops::kMatmul) ? std::make_shared<const Op>(ops::call_beneath(*op)) : nullptr;
}

}  // namespace

Trace canonicalize_matmuls(Trace trace) {
  replace_ops(trace.ops, ops::matmul_over);
  return trace;
}

Trace open_matmuls(Trace trace) {
  replace_ops(trace.ops, opened);
  return trace;
}

}  // namespace fulmen
