#include "executors/executor.h"

#include <algorithm>
#include <span>

#include "loops/graph.h"
#include "ops/prims.h"

namespace fulmen {
namespace {

bool fuses_entirely(const Op& op) {
  if (!op.is(Family::kComposite)) return loops::is_fusible(op);
  return std::ranges::all_of(op.body, [](const OpRef& inner) { return fuses_entirely(*inner); });
}

// Gives the op's own result values, in their own layout, to what an executor computed.
void bind_results(Builder& b, const Op& op, const Values& computed) {
  for (size_t i = 0; i < computed.size(); ++i) {
    if (!computed[i]) continue;
    Op copy = b.draft(prims::kCopy, {computed[i], op.results[i].strides()});
    copy.results = {op.results[i]};
    b.append(std::move(copy));
  }
}

// Adds what ops read, and what leaves a body.
void add_uses(const std::vector<OpRef>& ops, ValueSet& used) {
  for (const OpRef& op : ops) {
    for (const Value& operand : op->args.tensors()) used.insert(operand);
    if (!op->body.empty()) used.insert(op->results.begin(), op->results.end());
    add_uses(op->body, used);
  }
}

void claim(Builder& b, const OpRef& op, std::span<const Executor> executors, const ValueSet& active,
           const ValueSet& used) {
  b.at(*op);
  for (const Executor& executor : executors) {
    if (op->results.empty()) break;
    if (executor.fuses == op->result().device().kind && fuses_entirely(*op)) {
      executors = {executors.data(), &executor};  // Only those before it get a look inside.
      if (std::ranges::none_of(executors, &Executor::is_users)) return b.append(op);
      break;
    }
    if (!executor.implement) continue;
    // It may leave out results that nothing uses.
    auto is_enough = [&](const Value& computed, const Value& result) { return computed || !used.contains(result); };
    std::optional<Values> computed = executor.implement(b, *op, active);
    if (computed && std::ranges::equal(*computed, op->results, is_enough)) return bind_results(b, *op, *computed);
  }
  if (!op->is(Family::kComposite) || op->info->calls_first_argument) return b.append(op);
  std::vector<OpRef> body = b.collect([&] {
    for (const OpRef& inner : op->body) claim(b, inner, executors, active, used);
  });
  if (body == op->body) return b.append(op);
  if (!op->info->derivative) {
    for (const OpRef& inner : body) b.append(inner);
    return;
  }
  Op whole = *op;  // Its body may have no derivative.
  whole.body = std::move(body);
  b.append(std::move(whole));
}

}  // namespace

bool is_fused(const Executors& executors, Device device) {
  return std::ranges::any_of(
      executors, [&](const Executor& executor) { return executor.fuses == device.kind && executor.is_available(); });
}

Trace claim_operators(const Trace& trace, const Executors& executors, const ValueSet& active) {
  Trace claimed = trace.without_ops();
  Builder b(claimed);
  ValueSet used(trace.outputs.begin(), trace.outputs.end());
  add_uses(trace.ops, used);
  for (const OpRef& op : trace.ops) claim(b, op, executors, active, used);
  return claimed;
}

}  // namespace fulmen
