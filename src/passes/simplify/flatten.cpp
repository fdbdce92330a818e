#include "passes/simplify/flatten.h"

namespace fulmen {
namespace {

void append_leaves(const std::vector<OpRef>& ops, const std::function<bool(const Op&)>& keep_whole, Trace& flat) {
  for (const OpRef& op : ops) {
    if (op->is(Family::kComposite) && !(keep_whole && keep_whole(*op))) {
      append_leaves(op->body, keep_whole, flat);
    } else {
      flat.ops.push_back(op);
    }
  }
}

}  // namespace

Trace flatten(const Trace& trace, const std::function<bool(const Op&)>& keep_whole) {
  Trace flat = trace.without_ops();
  append_leaves(trace.ops, keep_whole, flat);
  return flat;
}

}  // namespace fulmen
