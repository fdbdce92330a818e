#include "passes/autodiff/derivatives.h"

#include <algorithm>

#include "base/error.h"
#include "ops/tensor.h"
#include "passes/autodiff/autodiff.h"
#include "passes/simplify/dce.h"
#include "passes/simplify/flatten.h"

namespace fulmen {
namespace {

ValueSet depending_on_inputs(const Trace& function) {
  ValueSet active = values_requiring_grad(function, {function.inputs.begin(), function.inputs.end()});
  return active;
}

Trace reverse(const Trace& function, Values cotangents, const Formula& formula) {
  ValueSet active = depending_on_inputs(function);
  for (size_t i = 0; i < cotangents.size(); ++i) {
    if (!active.contains(function.outputs[i])) cotangents[i] = {};
  }
  return eliminate_dead_code(differentiate(function, active, cotangents, formula));
}

// Forward mode passes through no_grad, where the reverse pass that it is made from stops.
bool stops_at_no_grad(const std::vector<OpRef>& ops, const ValueSet& active) {
  return std::ranges::any_of(ops, [&](const OpRef& op) {
    auto is_active = [&](const Value& operand) { return active.contains(operand); };
    bool hides = op->no_grad && std::ranges::any_of(op->args.tensors(), is_active);
    return hides || op->is(prims::kOverwrite) || stops_at_no_grad(op->body, active);
  });
}

// A formula that autograd runs is given all the operands of its op, whether it reads them or not.
bool reads_any(const Trace& trace, const Values& values) {
  ValueSet read(trace.outputs.begin(), trace.outputs.end());
  auto is_read = [&](const Value& value) { return read.contains(value); };
  for (auto latest = trace.ops.rbegin(); latest != trace.ops.rend(); ++latest) {
    const OpRef& op = *latest;
    if (op->info->name == "composable_vjp" || std::ranges::none_of(op->results, is_read)) continue;
    for (const Value& operand : op->args.tensors()) read.insert(operand);
  }
  return std::ranges::any_of(values, is_read);
}

bool defines_any(const Op& op, const ValueSet& values, const Values& except) {
  auto is_wanted = [&](const Value& x) { return values.contains(x) && std::ranges::count(except, x) == 0; };
  return std::ranges::any_of(op.results, is_wanted) ||
         std::ranges::any_of(op.body, [&](const OpRef& inner) { return defines_any(*inner, values, except); });
}

}  // namespace

Trace vjp(const Trace& function, const Values& cotangents, const Formula& formula) {
  Trace backward = reverse(function, cotangents, formula);
  backward.inputs = cotangents;
  Builder b(backward);
  if (!function.ops.empty()) b.line = function.ops.back()->line;
  for (size_t i = 0; i < function.inputs.size(); ++i) {
    const Value& input = function.inputs[i];
    Value& gradient = backward.outputs[i];
    gradient = ops::copy(b, gradient ? gradient : ops::full_like(b, input, 0), preserved_strides(input.type()));
  }
  return backward;
}

// The reverse pass is linear in its cotangents, so its own reverse pass is the forward one, whatever they are.
Trace jvp(const Trace& function, const Values& tangents, const Formula& formula, const ForwardRule& forward_rule) {
  if (stops_at_no_grad(function.ops, depending_on_inputs(function)))
    throw Unsupported("under jvp, it hides part of its work from autograd");
  Trace forward{.name = function.name, .inputs = tangents, .next_name = function.next_name};
  Builder b(forward);
  if (!function.ops.empty()) b.line = function.ops.back()->line;
  Values cotangents;
  for (const Value& output : function.outputs) cotangents.push_back(ops::full_like(b, output, 0));
  Trace linear = reverse(with_exact_transposes(function, forward_rule), cotangents, formula);
  linear.inputs = cotangents;
  Trace transposed = reverse(linear, tangents, formula);
  for (const Trace& part : {reveal(linear, free_values(transposed)), transposed}) {
    for (const OpRef& op : part.ops) b.append(op);
  }
  for (size_t i = 0; i < function.outputs.size(); ++i) {
    const Value& tangent = transposed.outputs[i];
    forward.outputs.push_back(tangent ? ops::copy(b, tangent, preserved_strides(function.outputs[i].type())) : tangent);
  }
  if (reads_any(forward, cotangents)) throw Unsupported("under jvp, it has a gradient that cannot be transposed");
  return eliminate_dead_code(forward);
}

Values free_values(const Trace& trace) {
  ValueSet seen(trace.inputs.begin(), trace.inputs.end());
  Values free;
  auto use = [&](const Value& value) {
    if (value && seen.insert(value).second) free.push_back(value);
  };
  for (const OpRef& op : trace.ops) {
    std::ranges::for_each(op->args.tensors(), use);
    seen.insert(op->results.begin(), op->results.end());
  }
  std::ranges::for_each(trace.outputs, use);
  return free;
}

Trace reveal(const Trace& trace, const Values& values) {
  ValueSet wanted(values.begin(), values.end());
  return flatten(trace, [&](const Op& op) { return !defines_any(op, wanted, op.results); });
}

std::vector<OpRef> with_grad_mode(const std::vector<OpRef>& ops, bool enabled) {
  std::vector<OpRef> changed;
  for (const OpRef& op : ops) {
    Op copy = *op;
    copy.no_grad = !enabled;
    copy.body = with_grad_mode(op->body, enabled);
    changed.push_back(std::make_shared<const Op>(std::move(copy)));
  }
  return changed;
}

bool computes_with_grad(const std::vector<OpRef>& ops) {
  return std::ranges::any_of(ops, [](const OpRef& op) {
    return op->body.empty() ? !op->no_grad && !op->is(Family::kView) : computes_with_grad(op->body);
  });
}

}  // namespace fulmen
