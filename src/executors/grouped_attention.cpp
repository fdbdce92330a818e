#include "executors/grouped_attention.h"

#include <algorithm>

#include "ops/known.h"
#include "ops/tensor.h"

namespace fulmen {
namespace {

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
  executor.implement = [implement = std::move(executor.implement), made_by = producers(trace)](Builder& b, const Op& op,
                                                                                               const ValueSet& active) {
    if (op.info->target != "aten::scaled_dot_product_attention") return implement(b, op, active);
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

}  // namespace fulmen
