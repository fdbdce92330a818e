#include "torch/recorder/expansion.h"

#include <algorithm>

#include "base/error.h"
#include "passes/autodiff/autodiff.h"
#include "passes/autodiff/derivatives.h"
#include "symbolic/assumptions.h"
#include "torch/arguments.h"
#include "torch/bridge.h"
#include "torch/modes.h"
#include "torch/recorder/scratch_recorder.h"
#include "torch/tensor.h"

namespace fulmen::torch {
namespace {

const OpInfo& define_primitive(OpInfo info) {
  info.module = "prims";
  return define_call(info, bridge().primitive(info.name.c_str()));
}

Dims result_positions(const Op& op) {
  return op.result_positions.empty() ? all_dims(static_cast<int>(op.results.size())) : op.result_positions;
}

// `vjp(function, wanted, positions, cotangents, *args, **kwargs)`, where `wanted` are indices among the tensors.
Args vjp_args(const Backward& d, const Dims& wanted) {
  Args args = d.op.args;
  args.positional.insert(args.positional.begin(),
                         {foreign(function_of(*d.op.info)), wanted, result_positions(d.op), d.cotangents});
  return args;
}

// Goes back to `before`, but keeps the special cases that a formula ruled out before it first pinned a size.
void forget_pins(Assumptions& assumptions, Assumptions before) {
  std::vector<Condition> conditions = assumptions.take_conditions();
  assumptions = before;
  for (const Condition& condition : std::span(conditions).subspan(before.take_conditions().size())) {
    if (condition.kind == Condition::kZero || condition.kind == Condition::kDefinition) return;
    if (condition.kind == Condition::kNonZero) assumptions.decide_equal(condition.expr, 0);
  }
}

std::optional<Values> traced_gradients(Backward& d, const Args& args, bool is_composable) {
  Trace scratch = d.builder.scratch_trace();
  ScratchRecorder expansion(d.builder, scratch);
  expansion.reuse(d.op);
  auto proxy = [&](const Value& value) { return expansion.proxy(value); };
  Assumptions* assumptions = Assumptions::current();
  Assumptions before = *assumptions;
  nb::object gradients =
      expansion.record_or_pin(is_composable ? bridge().vjp_with_graph : bridge().vjp, positional_to_python(args, proxy),
                              keywords_to_python(args, proxy), true);
  // Running the formula through autograd on every call costs less than compiling for every size.
  bool has_pinned = assumptions->eliminated_count() > before.eliminated_count();
  if (is_composable) expansion.ignore_detaching();
  // Only a traced formula can give no gradient at all, as some do for empty operands.
  auto is_empty = [](const Value& operand) { return current_value(operand.numel()) == 0; };
  auto withholds_gradient = [&] {
    return std::ranges::any_of(d.op.args.tensors(), is_empty) &&
           std::ranges::any_of(leaves(gradients), &nb::object::is_none);
  };
  if (gradients.is_valid() && (!has_pinned || d.op.has(kRandom) || withholds_gradient()))
    return expansion.splice(leaves(gradients));
  forget_pins(*assumptions, std::move(before));
  return std::nullopt;
}

Values gradients_at_run_time(Backward& d, const Args& args, const Values& wanted, bool is_composable) {
  static const OpInfo& plain = define_primitive({.name = "vjp"});
  static const OpInfo& composable = define_primitive({.name = "composable_vjp"});
  if (d.op.has(kRandom)) throw Unsupported(cat("the derivative of ", d.op.info->name, " cannot be traced"));
  Op op = d.builder.draft(is_composable ? composable : plain, args);
  for (const Value& x : wanted)
    op.results.push_back(d.builder.new_value(contiguous_type(x.dtype(), x.device(), x.sizes())));
  Values gradients = op.results;
  d.builder.append(std::move(op));
  return gradients;
}

bool apply_formula(Backward& d, bool is_composable, bool must_be_traced = false) {
  Values operands = d.op.args.tensors();
  Values wanted;
  Dims indices;
  for (size_t i = 0; i < operands.size(); ++i) {
    if (!d.wants(operands[i])) continue;
    wanted.push_back(operands[i]);
    indices.push_back(static_cast<int>(i));
  }
  Args args = vjp_args(d, indices);
  std::optional<Values> traced = traced_gradients(d, args, is_composable);
  if (!traced && must_be_traced) return false;
  Values gradients = traced ? *traced : gradients_at_run_time(d, args, wanted, is_composable);
  for (size_t i = 0; i < wanted.size(); ++i) {
    if (gradients[i]) d.give(wanted[i], [&] { return gradients[i]; });
  }
  return true;
}

// `vmap(function, mapped, positions, size, randomness, *args, **kwargs)`, where `mapped` are indices among the tensors.
Args vmap_args(const MappedOp& m) {
  Foreign function = foreign(function_of(*m.op.info));
  function.text = cat(m.op.info->module, ".", m.op.info->name);
  const char* randomness = m.batch.randomness == Randomness::kDifferent ? "different" : "same";
  Args args = m.args;
  args.positional.insert(args.positional.begin(),
                         {function, m.mapped, result_positions(m.op), m.batch.size, randomness});
  return args;
}

std::optional<Values> traced_batch(Builder& b, const MappedOp& m, const Args& args) {
  Trace scratch = b.scratch_trace();
  ScratchRecorder expansion(b, scratch);
  auto proxy = [&](const Value& value) { return expansion.proxy(value); };
  Assumptions* assumptions = Assumptions::current();
  Assumptions before = *assumptions;
  nb::object results = expansion.record_or_pin(bridge().vmap_by_rule, positional_to_python(args, proxy),
                                               keywords_to_python(args, proxy));
  if (!results.is_valid() || assumptions->eliminated_count() > before.eliminated_count()) {
    *assumptions = std::move(before);
    return std::nullopt;
  }
  Values values;
  for (const OpRef& op : with_grad_mode(b.collect([&] { values = expansion.splice(leaves(results)); }), !m.op.no_grad))
    b.append(op);
  return values;
}

Values apply_batching_rule(Builder& b, const MappedOp& m) {
  static const OpInfo& pure = define_primitive({.name = "vmap"});
  static const OpInfo& external = define_primitive({.name = "vmap", .effects = kExternal});
  static const OpInfo& random = define_primitive({.name = "vmap", .effects = kRandom});
  Args args = vmap_args(m);
  if (std::optional<Values> traced = traced_batch(b, m, args)) return *traced;
  Op op = b.draft(m.op.has(kRandom) ? random : m.op.has(kExternal) ? external : pure, args);
  for (const Value& example : m.op.results) {
    op.results.push_back(
        b.new_value(contiguous_type(example.dtype(), example.device(), batched_sizes(m.batch.size, example))));
    if (std::ranges::count(m.op.constant_results, example) > 0) op.constant_results.push_back(op.results.back());
  }
  Values results = op.results;
  b.append(std::move(op));
  return results;
}

Op draft_batched_composite(Builder& b, const MappedOp& m) {
  static const OpInfo& composite =
      define_primitive({.name = "vmap", .family = Family::kComposite, .derivative = by_pytorch_formula});
  return b.draft(composite, vmap_args(m));
}

}  // namespace

void trace_pytorch_formula(Backward& d) { apply_formula(d, false); }

void trace_composable_formula(Backward& d) { apply_formula(d, true); }

bool try_composable_formula(Backward& d) { return apply_formula(d, true, true); }

// `jvp(function, positions, tangents, *args, **kwargs)` gives the tangents of the results at `positions`.
Values apply_forward_rule(Builder& b, const Op& op, const Values& tangents) {
  static const OpInfo& jvp = define_primitive({.name = "jvp"});
  Dims all = result_positions(op);
  Dims positions;
  Values results(op.results.size());
  for (size_t i = 0; i < results.size(); ++i) {
    const Value& result = op.results[i];
    if (!is_differentiable(result.dtype())) continue;
    positions.push_back(all[i]);
    results[i] = b.new_value(contiguous_type(result.dtype(), result.device(), result.sizes()));
  }
  Args args = op.args;
  args.positional.insert(args.positional.begin(), {foreign(function_of(*op.info)), positions, tangents});
  Op forward = b.draft(jvp, args);
  std::ranges::copy_if(results, std::back_inserter(forward.results), &Value::operator bool);
  b.append(std::move(forward));
  return results;
}

PytorchBatching pytorch_batching() { return {apply_batching_rule, draft_batched_composite}; }

Executor python_executor(std::string name, const nb::dict& implementations) {
  std::unordered_map<std::string, Foreign> table;
  for (auto [target, function] : implementations) table[text_of(target)] = foreign(function);
  auto implement = [table](Builder& b, const Op& op, const ValueSet& active) -> std::optional<Values> {
    auto found = table.find(op.info->target);
    if (found == table.end()) return std::nullopt;
    Trace scratch = b.scratch_trace();
    ScratchRecorder expansion(b, scratch);
    bool is_tracked = std::ranges::any_of(op.results, [&](const Value& result) { return active.contains(result); });
    ModeScope scope(Modes::current(), Modes::current().with_grad(is_tracked));
    auto proxy = [&](const Value& value) { return expansion.proxy(value, is_tracked && active.contains(value)); };
    nb::object returned = expansion.record(to_python(found->second, {}), positional_to_python(op.args, proxy),
                                           keywords_to_python(op.args, proxy));
    if (!returned.is_valid() || returned.is(Py_NotImplemented)) return std::nullopt;
    return expansion.splice(results_of(op, returned));
  };
  return {.name = std::move(name), .implement = implement};
}

}  // namespace fulmen::torch
