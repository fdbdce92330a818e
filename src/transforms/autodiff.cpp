#include "transforms/autodiff.h"

#include <algorithm>

#include "base/error.h"
#include "ops/tensor.h"

namespace fulmen {
namespace {

bool is_differentiated_through_body(const Op& op) { return op.is(Family::kComposite) && !op.info->derivative; }

class ReverseSweep {
 public:
  ReverseSweep(Trace& backward, const ValueSet& active, const std::function<void(Backward&)>& pytorch_formula)
      : builder_(backward), active_(active), pytorch_formula_(pytorch_formula) {}

  void accumulate(const Value& value, const Value& gradient) {
    auto [sum, is_first] = gradients_.emplace(value, gradient);
    if (!is_first) sum->second = ops::apply(builder_, prims::kAdd, {sum->second, gradient});
  }

  Value gradient(const Value& value) const {
    auto found = gradients_.find(value);
    return found == gradients_.end() ? Value() : found->second;
  }

  void visit(const std::vector<OpRef>& ops) {
    for (auto op = ops.rbegin(); op != ops.rend(); ++op) {
      if (is_differentiated_through_body(**op)) {
        visit((*op)->body);
      } else {
        apply_rule(**op);
      }
    }
  }

 private:
  void apply_rule(const Op& op) {
    Values cotangents;
    for (const Value& result : op.results) cotangents.push_back(gradient(result));
    if (std::ranges::count(cotangents, Value()) == std::ssize(cotangents)) return;
    builder_.line = op.line;
    Backward step{builder_,
                  op,
                  std::move(cotangents),
                  [this](const Value& value) { return active_.contains(value); },
                  [this](const Value& value, const Value& gradient) { accumulate(value, gradient); },
                  pytorch_formula_};
    try {
      (op.info->derivative ? op.info->derivative : pytorch_formula_)(step);
    } catch (const Declined&) {
      FULMEN_FAIL("the derivative rule failed for ", print(op));
    }
  }

  Builder builder_;
  const ValueSet& active_;
  const std::function<void(Backward&)>& pytorch_formula_;
  ValueMap<Value> gradients_;
};

}  // namespace

void propagate_requires_grad(const Op& op, ValueSet& active) {
  if (op.no_grad) return;
  if (is_differentiated_through_body(op)) {
    for (const OpRef& inner : op.body) propagate_requires_grad(*inner, active);
    return;
  }
  if (!op.info->derivative && !op.is(Family::kLibrary)) return;
  if (std::ranges::none_of(op.args.tensors(), [&](const Value& operand) { return active.contains(operand); })) return;
  for (const Value& result : op.results) {
    if (op.info->has_constant_extras && result != op.result()) break;
    if (is_differentiable(result.dtype()) && std::ranges::count(op.constant_results, result) == 0)
      active.insert(result);
  }
}

std::vector<size_t> connected_outputs(const Trace& forward, const ValueSet& active) {
  ValueMap<const Op*> made_by = producers(forward);
  std::unordered_map<const Op*, size_t> reached_from;
  std::vector<size_t> groups;
  for (const Value& output : forward.outputs) {
    size_t self = groups.emplace_back(groups.size());
    for (Values pending = {output}; !pending.empty();) {
      auto maker = active.contains(pending.back()) ? made_by.find(pending.back()) : made_by.end();
      pending.pop_back();
      if (maker == made_by.end()) continue;
      if (auto [visit, is_first] = reached_from.emplace(maker->second, self); is_first) {
        std::ranges::copy(maker->second->args.tensors(), std::back_inserter(pending));
      } else if (groups[visit->second] != groups[self]) {
        auto [kept, merged] = std::minmax({groups[visit->second], groups[self]});
        std::ranges::replace(groups, merged, kept);
      }
    }
  }
  return groups;
}

Trace differentiate(const Trace& forward, const ValueSet& active, const Values& cotangents,
                    const std::function<void(Backward&)>& pytorch_formula) {
  Trace backward{.name = "backward", .next_name = forward.next_name};
  ReverseSweep sweep(backward, active, pytorch_formula);
  for (size_t i = 0; i < cotangents.size(); ++i) {
    if (!cotangents[i]) continue;
    backward.inputs.push_back(cotangents[i]);
    sweep.accumulate(forward.outputs[i], cotangents[i]);
  }
  sweep.visit(forward.ops);
  for (const Value& input : forward.inputs) backward.outputs.push_back(sweep.gradient(input));
  return backward;
}

}  // namespace fulmen
