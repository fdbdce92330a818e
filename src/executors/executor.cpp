#include "executors/executor.h"

#include <algorithm>

#include "base/error.h"
#include "fusion/fuse.h"
#include "ops/prims.h"

namespace fulmen {
namespace {

bool fuses_entirely(const Op& op) {
  if (!op.is(Family::kComposite)) return fusion::is_fusible(op);
  return std::ranges::all_of(op.body, [](const OpRef& inner) { return fuses_entirely(*inner); });
}

// Gives the op's own result values, in their own layout, to what an executor computed.
void bind_results(Builder& b, const Executor& executor, const Op& op, const Values& computed) {
  FULMEN_CHECK(computed.size() == op.results.size(), executor.name, " gave the wrong number of results for ",
               print(op));
  for (size_t i = 0; i < computed.size(); ++i) {
    Op copy = b.draft(prims::kCopy, {computed[i], op.results[i].strides()});
    copy.results = {op.results[i]};
    b.append(std::move(copy));
  }
}

void claim(Builder& b, const OpRef& op, const Executors& executors, const ValueSet& active) {
  b.at(*op);
  for (const Executor& executor : executors) {
    if (op->results.empty()) break;
    if (executor.fuses == op->result().device().kind && fuses_entirely(*op)) return b.append(op);
    if (!executor.implement) continue;
    if (std::optional<Values> computed = executor.implement(b, *op, active))
      return bind_results(b, executor, *op, *computed);
  }
  if (!op->is(Family::kComposite)) return b.append(op);
  std::vector<OpRef> body = b.collect([&] {
    for (const OpRef& inner : op->body) claim(b, inner, executors, active);
  });
  if (body == op->body) return b.append(op);
  for (const OpRef& inner : body) b.append(inner);
}

}  // namespace

bool is_fused(const Executors& executors, Device device) {
  return std::ranges::any_of(
      executors, [&](const Executor& executor) { return executor.fuses == device.kind && executor.is_available(); });
}

Trace claim_operators(const Trace& trace, const Executors& executors, const ValueSet& active) {
  Trace claimed = trace.without_ops();
  Builder b(claimed);
  for (const OpRef& op : trace.ops) claim(b, op, executors, active);
  return claimed;
}

}  // namespace fulmen
