#include "passes/attention/repeated_heads.h"

namespace fulmen {

// The ops, from the first, by which `x` repeats each head of a [batch, heads, 1, positions, features].
std::vector<const Op*> RepeatedHeads::repetition(const Value& x, const Op& call, bool needs_gradient) const {
  std::vector<const Op*> steps;
  Value step = x;
  for (const OpInfo* info : {&prims::kReshape, &prims::kCopy, &prims::kExpand}) {
    auto found = made_by_.find(step);
    if (found == made_by_.end()) return {};
    const Op* op = found->second;
    while (op->is(Family::kComposite) && op->body.size() == 1) op = op->body[0].get();
    if (!op->is(*info) || (needs_gradient && (op->no_grad || watched_.contains(step)))) return {};
    if (needs_gradient && op->checkpoint != call.checkpoint) return {};
    steps.insert(steps.begin(), op);
    step = op->args[0].tensor();
  }
  const Value& expanded = steps[0]->result();
  bool repeats_heads = step.rank() == 5 && step.strides()[4] == 1 &&
                       step.sizes() == Shape{x.size(0), expanded.size(1), 1, x.size(2), x.size(3)} &&
                       expanded.size(1) * expanded.size(2) == x.size(1) && expanded.numel() == x.numel();
  return repeats_heads ? steps : std::vector<const Op*>();
}

bool RepeatedHeads::read_originals(ops::Attention& a, Builder& b, Rewriter& body, const Op& call,
                                   bool needs_gradient) const {
  std::vector<const Op*> of_keys = repetition(a.keys, call, needs_gradient);
  std::vector<const Op*> of_values = repetition(a.values, call, needs_gradient);
  if (of_keys.empty() || of_values.empty() || of_keys[0]->result().size(1) != of_values[0]->result().size(1) ||
      a.queries == a.keys || a.queries == a.values) {
    return false;
  }
  auto original = [&](const Value& repeated, const std::vector<const Op*>& steps) {
    Value heads = ops::squeeze(b, steps[0]->args[0].tensor(), {2});
    if (needs_gradient) heads = unsaved(b, heads);
    Value x = ops::unsqueeze(body.at(*steps[0]), heads, {2});
    for (const Op* step : steps) {
      Op again = *step;
      again.args.positional[0] = x;
      again.results = {x = b.new_value(step->result().type())};
      body.at(again).append(again);
    }
    body.replace(repeated, x);
    return heads;
  };
  bool are_same = a.keys == a.values;
  a.keys = original(a.keys, of_keys);
  a.values = are_same ? a.keys : original(a.values, of_values);
  return true;
}

Value unsaved(Builder& b, const Value& x) { return is_dense(x.type()) ? ops::copy(b, x, x.strides()) : x; }

}  // namespace fulmen
