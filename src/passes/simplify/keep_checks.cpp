#include "passes/simplify/keep_checks.h"

#include <algorithm>

#include "ops/prims.h"
#include "passes/simplify/cse.h"
#include "passes/simplify/dce.h"
#include "passes/simplify/flatten.h"

namespace fulmen {
namespace {

bool has_leaf(const Op& op, const std::function<bool(const Op&)>& test) {
  if (!op.is(Family::kComposite)) return test(op);
  return std::ranges::any_of(op.body, [&](const OpRef& inner) { return has_leaf(*inner, test); });
}

ValueSet results_in(const Trace& trace) {
  ValueSet results;
  for (const OpRef& op : trace.ops) results.insert(op->results.begin(), op->results.end());
  return results;
}

}  // namespace

const OpInfo kKeep = {.module = "prims", .name = "keep", .effects = kExternal, .shape = [](const Args&) {
                        return std::vector<TensorType>();
                      }};

Trace keep_checks(const Trace& trace, const std::function<bool(const OpInfo&)>& checks_values) {
  auto is_check = [&](const Op& op) {
    return op.is(prims::kCheckIndex) || (!op.results.empty() && checks_values(*op.info));
  };
  if (std::ranges::none_of(trace.ops, [&](const OpRef& op) { return has_leaf(*op, is_check); })) return trace;
  Trace distinct = eliminate_common_subexpressions(flatten(trace));
  ValueSet computed = results_in(distinct);
  ValueSet used = results_in(eliminate_dead_code(distinct));
  auto is_lost = [&](const Op& op) {
    return is_check(op) && computed.contains(op.result()) && !used.contains(op.result());
  };

  Trace result = trace.without_ops();
  Builder b(result);
  for (const OpRef& op : trace.ops) {
    b.at(*op).append(op);
    if (!has_leaf(*op, is_lost)) continue;
    // The op may still be needed whole, for its derivative. Its checks are made by a copy of its body.
    Trace alone = b.scratch_trace();
    alone.ops = {op};
    ValueMap<Value> renamed;
    for (const OpRef& leaf : flatten(alone).ops) {
      if (leaf->is_effectful()) {
        b.emit(kKeep, {op->results});
        break;
      }
      Op copy = *leaf;
      copy.no_grad = true;
      copy.args = leaf->args.with_tensors([&](const Value& x) { return renamed.contains(x) ? renamed[x] : x; });
      for (Value& value : copy.results) value = renamed[value] = b.new_value(value.type());
      copy.constant_results.clear();
      Values results = copy.results;
      b.append(std::move(copy));
      if (is_lost(*leaf)) b.emit(kKeep, {results});
    }
  }
  return result;
}

}  // namespace fulmen
