#include "passes/autodiff/autodiff.h"

#include <algorithm>

#include "base/error.h"
#include "ops/tensor.h"
#include "passes/autodiff/slice_gradients.h"

namespace fulmen {
namespace {

bool is_differentiated_through_body(const Op& op) { return op.is(Family::kComposite) && !op.info->derivative; }

void list_steps(const std::vector<OpRef>& ops, std::vector<const Op*>& steps) {
  for (const OpRef& op : ops)
    is_differentiated_through_body(*op) ? list_steps(op->body, steps) : steps.push_back(op.get());
}

class ReverseSweep {
 public:
  ReverseSweep(Trace& backward, const ValueSet& active, const std::function<void(Backward&)>& pytorch_formula)
      : builder_(backward), active_(active), pytorch_formula_(pytorch_formula) {}

  void accumulate(const Value& value, const Value& gradient) {
    settle_slices(value);  // The sum keeps eager's order.
    add(value, gradient);
  }

  Value gradient(const Value& value) {
    if (auto empty = slices_.extract(value); empty && !gradients_.contains(value))
      add(value, empty.mapped().join(builder_, value));
    auto found = gradients_.find(value);
    return found == gradients_.end() ? Value() : found->second;
  }

  void visit(const std::vector<OpRef>& ops) {
    std::vector<const Op*> steps;
    list_steps(ops, steps);
    ValueMap<const Op*> first_slices;
    for (const Op* op : steps) {
      if (op->is(prims::kSlice)) first_slices.emplace(op->args[0].tensor(), op);
    }
    for (auto step = steps.rbegin(); step != steps.rend(); ++step) {
      const Op& op = **step;
      if (!op.is(prims::kSlice) || !collect(op)) apply_rule(op);
      // Waiting any longer would hold back a weight's gradient.
      if (op.is(prims::kSlice) && first_slices[op.args[0].tensor()] == &op) settle_slices(op.args[0].tensor());
    }
  }

 private:
  void add(const Value& value, const Value& gradient) {
    auto [sum, is_first] = gradients_.emplace(value, gradient);
    if (!is_first) sum->second = ops::apply(builder_, prims::kAdd, {sum->second, gradient});
  }

  bool collect(const Op& slice) {
    const Value& whole = slice.args[0].tensor();
    Value piece = gradient(slice.result());
    if (!piece || !active_.contains(whole) || !SliceGradients::can_hold(slice, piece)) return false;
    builder_.line = slice.line;
    if (!slices_[whole].is_apart_from(slice)) settle_slices(whole);
    slices_[whole].add(slice, piece);
    return true;
  }

  // Empty slices stay, since they give zeros if nothing else gives a gradient.
  void settle_slices(const Value& whole) {
    auto waiting = slices_.find(whole);
    if (waiting != slices_.end() && waiting->second.has_elements())
      add(whole, slices_.extract(waiting).mapped().join(builder_, whole));
  }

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
  ValueMap<SliceGradients> slices_;  // Not yet part of `gradients_`.
};

}  // namespace

ValueSet values_requiring_grad(const Trace& trace, ValueSet active) {
  for (const OpRef& op : trace.ops) propagate_requires_grad(*op, active);
  return active;
}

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
