#include "executors/attention.h"

#include <algorithm>

#include "loops/graph.h"
#include "ops/attention.h"
#include "passes/attention/canonicalize_attention.h"
#include "passes/uses.h"

namespace fulmen {
namespace {

using ops::Attention;

// (queries, keys, values, is_causal, scale): what the "cudnn" executor is offered.
const OpInfo kPlainAttention = {.module = "prims", .name = "attention", .target = "prims::attention"};

bool swaps_heads(const Op& op) {
  if (op.is(Family::kComposite) && op.body.size() == 1) return swaps_heads(*op.body[0]);
  return op.is(prims::kPermute) && op.args[1].dims() == Dims{0, 2, 1, 3};
}

bool is_computed_by_kernel(const Op& op) {
  if (!op.is(Family::kComposite)) return loops::is_fusible(op) && !op.is(Family::kView);
  return !op.body.empty() && is_computed_by_kernel(*op.body.back());
}

// A result with its heads within its positions needs no copy where the program swaps the two.
Shape swapped_strides(const Value& x) { return dense_strides(x.sizes(), {0, 2, 1, 3}); }

class AttentionSelector {
 public:
  AttentionSelector(const Trace& trace, ValueSet active, const Executors& executors)
      : result_(trace.without_ops()), b_(result_), uses_(trace), active_(std::move(active)), executors_(executors) {
    for (const OpRef& op : trace.ops) {
      if (swaps_heads(*op) && uses_.count(op->args[0].tensor()) == 1 && is_contiguous(op->args[0].tensor().type()))
        swapped_.insert(op->args[0].tensor());
    }
    for (const OpRef& op : trace.ops) ops::is_attention(*op) ? settle(op) : b_.append(op);
  }

  Trace finish() { return std::move(result_); }

 private:
  void settle(const OpRef& op) {
    b_.at(*op);
    if (give_to_cudnn(*op)) return;
    for (const OpRef& inner : op->body) b_.append(inner);
  }

  // cuDNN lays its result out like the queries, which the kernel that computes them can store in any order.
  bool give_to_cudnn(const Op& op) {
    Attention a = Attention::of(op);
    const auto& library = dynamic_cast<const PytorchAttention&>(*op.attachment);
    if (library.kernel != PytorchAttention::kCudnn || a.score || (a.mask && !a.is_causal()) || a.dropout != 0)
      return false;
    const Op* maker = uses_.private_producer(a.queries);
    bool moves_queries = swapped_.contains(op.result()) && maker != nullptr && is_computed_by_kernel(*maker) &&
                         is_fused(executors_, a.queries.device());
    if (!moves_queries && !library.repeats_keys) return false;
    std::optional<Values> results;
    std::vector<OpRef> calls = b_.collect([&] {
      Value queries = moves_queries ? ops::copy(b_, a.queries, swapped_strides(a.queries)) : a.queries;
      if (active_.contains(a.queries)) active_.insert(queries);
      Op call = b_.draft(kPlainAttention, {queries, a.keys, a.values, a.is_causal(), a.scale});
      call.results = op.results;
      for (const Executor& executor : executors_) {
        if (!results && executor.implement && !executor.is_users) results = executor.implement(b_, call, active_);
      }
    });
    if (!results) return false;
    for (const OpRef& call : calls) b_.append(call);
    bind(op.result(), results->front());
    return true;
  }

  void bind(const Value& result, const Value& computed) {
    Op copy = b_.draft(prims::kCopy, {computed, result.strides()});
    copy.results = {result};
    b_.append(std::move(copy));
  }

  Trace result_;
  Builder b_;
  SoleUses uses_;
  ValueSet active_;
  const Executors& executors_;
  ValueSet swapped_;  // Contiguous values whose only use swaps their heads and positions.
};

}  // namespace

Trace select_attention(const Trace& trace, const ValueSet& active, const Executors& executors) {
  return AttentionSelector(trace, active, executors).finish();
}

}  // namespace fulmen
