#include "executors/attention.h"

#include <algorithm>

#include "fusion/fuse.h"
#include "ops/known.h"
#include "ops/tensor.h"
#include "passes/uses.h"

namespace fulmen {
namespace {

bool is_attention(const Op& op) { return op.info->target == "aten::scaled_dot_product_attention"; }

bool calls_cudnn(const Op& op) {
  return op.info->target == "aten::_scaled_dot_product_cudnn_attention" ||
         std::ranges::any_of(op.body, [](const OpRef& inner) { return calls_cudnn(*inner); });
}

bool swaps_heads(const Op& op) {
  if (op.is(Family::kComposite) && op.body.size() == 1) return swaps_heads(*op.body[0]);
  return op.is(prims::kPermute) && op.args[1].dims() == Dims{0, 2, 1, 3};
}

bool is_computed_by_kernel(const Op& op) {
  if (!op.is(Family::kComposite)) return fusion::is_fusible(op) && !op.is(Family::kView);
  return !op.body.empty() && is_computed_by_kernel(*op.body.back());
}

// The results of attention that would be copied for want of such queries.
ValueSet find_swapped_results(const Trace& trace) {
  SoleUses uses(trace);
  ValueSet results;
  for (const OpRef& op : trace.ops) {
    const Op* attention = swaps_heads(*op) ? uses.private_producer(op->args[0].tensor()) : nullptr;
    if (attention == nullptr || !is_attention(*attention) || !is_contiguous(attention->result().type())) continue;
    const Op* queries = uses.private_producer(attention->args[0].tensor());
    if (queries != nullptr && is_computed_by_kernel(*queries)) results.insert(attention->result());
  }
  return results;
}

// The [batch, groups, 1, positions, features] that `x` repeats, if it does.
Value before_repeating(const Value& x, const ValueMap<const Op*>& made_by, bool no_grad) {
  auto operand = [&](const Value& value, const OpInfo& maker) {
    auto found = value ? made_by.find(value) : made_by.end();
    bool matches = found != made_by.end() && found->second->is(maker) && found->second->no_grad == no_grad;
    return matches ? found->second->args[0].tensor() : Value();
  };
  Value expanded = operand(operand(x, prims::kReshape), ops::aten("clone"));
  Value original = operand(expanded, prims::kExpand);
  if (!original || original.rank() != 5 || x.rank() != 4) return {};
  bool repeats_heads = original.sizes() == Shape{x.size(0), expanded.size(1), 1, x.size(2), x.size(3)} &&
                       expanded.size(1) * expanded.size(2) == x.size(1) && expanded.numel() == x.numel();
  return repeats_heads ? original : Value();
}

}  // namespace

Executor preferring_grouped_attention(Executor executor, const Trace& trace) {
  if (!executor.implement) return executor;
  ValueMap<const Op*> made_by = producers(trace);
  for (const Value& output : trace.outputs) made_by.erase(output);  // A gradient must not go around one.
  executor.implement = [implement = std::move(executor.implement), made_by = std::move(made_by)](
                           Builder& b, const Op& op, const ValueSet& active) {
    if (!is_attention(op)) return implement(b, op, active);
    if (!calls_cudnn(op)) return std::optional<Values>();
    Value keys = before_repeating(op.args[1].tensor(), made_by, op.no_grad);
    Value values = before_repeating(op.args[2].tensor(), made_by, op.no_grad);
    const Value& queries = op.args[0].tensor();
    if (!keys || !values || keys.sizes() != values.sizes() || queries.rank() != 4 ||
        queries.size(1) != op.args[1].tensor().size(1)) {
      return implement(b, op, active);
    }
    Op grouped = op;
    ValueSet tracked = active;
    for (size_t position : {1, 2}) {
      Value original = ops::squeeze(b, position == 1 ? keys : values, {2});
      if (active.contains(op.args[position].tensor())) tracked.insert(original);
      grouped.args.positional[position] = original;
    }
    std::erase_if(grouped.args.keywords, [](const auto& keyword) { return keyword.first == "enable_gqa"; });
    grouped.args.keywords.emplace_back("enable_gqa", true);
    std::optional<Values> results = implement(b, grouped, tracked);
    return results ? results : implement(b, op, active);
  };
  return executor;
}

Executor preferring_swapped_queries(Executor executor, const Trace& trace, std::function<bool(Device)> is_fused) {
  if (!executor.implement) return executor;
  executor.implement = [implement = std::move(executor.implement), is_fused = std::move(is_fused),
                        swapped = find_swapped_results(trace)](Builder& b, const Op& op, const ValueSet& active) {
    if (!is_attention(op) || !swapped.contains(op.result())) return implement(b, op, active);
    const Value& queries = op.args[0].tensor();
    if (queries.rank() != 4 || !queries.device().is_cuda() || !is_fused(queries.device()))
      return implement(b, op, active);
    Shape strides = contiguous_strides({queries.size(0), queries.size(2), queries.size(1), queries.size(3)});
    std::swap(strides[1], strides[2]);
    Op changed = op;
    changed.args.positional[0] = ops::copy(b, queries, strides);
    ValueSet tracked = active;
    if (active.contains(queries)) tracked.insert(changed.args[0].tensor());
    return implement(b, changed, tracked);
  };
  return executor;
}

}  // namespace fulmen
