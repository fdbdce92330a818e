#include "torch/recorder/users_ops.h"

#include <nanobind/stl/shared_ptr.h>

#include <algorithm>
#include <map>

#include "base/error.h"
#include "ops/tensor.h"
#include "passes/aliases.h"
#include "passes/autodiff/autodiff.h"
#include "passes/simplify/flatten.h"
#include "torch/arguments.h"
#include "torch/bridge.h"
#include "torch/operators.h"
#include "torch/recorder/trace_editor.h"
#include "torch/tensor.h"
#include "torch/users_fault.h"

namespace fulmen::torch {
namespace {

Args with_callee(nb::handle callee, Args args) {
  args.positional.insert(args.positional.begin(), foreign(callee));
  return args;
}

Args without_callee(Args args) {
  args.positional.erase(args.positional.begin());
  return args;
}

ValueSet among(const Values& values, const std::function<bool(const Value&)>& test) {
  ValueSet chosen;
  std::ranges::copy_if(values, std::inserter(chosen, chosen.end()), test);
  return chosen;
}

// A rule repeats the forward ops. CSE finds the originals of the pure ones, and this finds those of the others.
Trace without_repeated_effects(const Trace& repeated, const Op& op) {
  std::vector<OpRef> originals =
      op.body.empty() ? std::vector{std::make_shared<const Op>(op)} : flatten({.ops = op.body}).ops;
  std::erase_if(originals, [](const OpRef& each) { return !each->is_effectful(); });
  auto next = originals.begin();
  Trace flat = flatten(repeated);
  Rewriter rewriter(flat);
  for (const OpRef& each : flat.ops) {
    if (next == originals.end() || !each->is(*(*next)->info) || each->label != (*next)->label) {
      rewriter.keep(each);
      continue;
    }
    for (size_t i = 0; i < each->results.size(); ++i) rewriter.replace(each->results[i], (*next)->results.at(i));
    ++next;
  }
  if (next != originals.end() && (*next)->has(kRandom))
    reject(cat(op.label, " is random, so its grad_transform must compute its result in the same way"));
  return rewriter.finish();
}

// `reference` computes what the op does, by ops that have derivatives.
void pull_back(Backward& d, const Trace& reference) {
  ValueSet active = among(reference.inputs, d.wants);
  for (const OpRef& op : reference.ops) {
    if (op->is_effectful()) reject(cat(d.op.label, " is random or has an effect, so it needs a grad_transform"));
    propagate_requires_grad(*op, active);
    d.builder.append(op);
  }
  Values cotangents = d.cotangents;
  for (size_t i = 0; i < cotangents.size(); ++i) {
    if (!active.contains(reference.outputs[i])) cotangents[i] = {};
  }
  Trace backward = differentiate(reference, active, cotangents, d.pytorch_formula);
  for (const OpRef& op : backward.ops) d.builder.append(op);
  for (size_t i = 0; i < reference.inputs.size(); ++i) {
    if (backward.outputs[i]) d.give(reference.inputs[i], [&] { return backward.outputs[i]; });
  }
}

// The callee gives a trace of its `grad_transform`, or of a reference, or neither.
void users_derivative(Backward& d) {
  Trace names = d.builder.scratch_trace();
  TraceEditor::Loan editor(names, among(d.op.args.tensors(), d.wants));
  as_users_code([&] {
    nb::object callee = to_python(d.op.args[0], {});
    nb::object call = editor->to_python(without_callee(d.op.args));
    nb::object found =
        callee.attr("_differentiate")(editor.python(), d.op, call[0], call[1], editor->to_python(Arg(d.cotangents)));
    if (found.is_none()) return d.pytorch_formula(d);
    const Trace& trace = nb::cast<const Trace&>(found[0]);
    if (is_true(found[1])) return pull_back(d, trace);
    Trace gradients = without_repeated_effects(trace, d.op);
    for (const OpRef& op : gradients.ops) d.builder.append(op);
    for (size_t i = 0; i < gradients.outputs.size(); ++i) {
      const Value& gradient = gradients.outputs[i];
      if (!gradient) continue;
      try {
        d.give(gradients.inputs[i], [&] { return gradient; });
      } catch (const Declined&) {
        reject(cat("the grad_transform of ", d.op.label, " gives ", gradient.type(), " as the gradient of ",
                   gradients.inputs[i].type()));
      }
    }
  });
}

const OpInfo& call_record(Family family, uint8_t effects) {
  static auto& records = *new std::map<std::pair<Family, uint8_t>, const OpInfo*>;
  const OpInfo*& record = records[{family, effects}];
  if (record != nullptr) return *record;
  OpInfo info{.name = "call", .family = family, .effects = effects, .derivative = users_derivative};
  info.calls_first_argument = true;
  return *(record = &define_call(std::move(info), bridge().call_operator));
}

// The same call as a library op, which stays whole.
Values emit_whole(Builder& b, const Op& op) {
  Op whole = op;
  whole.info = &Operator::of(bridge().overload_of(op.info->target.c_str())).opaque(op.is_effectful());
  whole.body.clear();
  for (Value& result : whole.results) result = b.new_value(result.type());
  Values results = whole.results;
  b.append(std::move(whole));
  return results;
}

// The implementation's ops, under one op whose derivative is the rule's.
Values emit_with_rule(Builder& b, const Op& op, const Trace& implementation, nb::handle rule, const ValueSet& active) {
  Args args = op.info->calls_first_argument ? without_callee(op.args) : op.args;
  Op whole = b.draft(call_record(Family::kComposite, 0), with_callee(rule, std::move(args)));
  whole.label = identifier(text_of(rule.attr("name")));
  whole.result_positions = op.result_positions;
  whole.body = b.collect([&] {
    for (const OpRef& inner : implementation.ops) b.append(inner);
    for (size_t i = 0; i < op.results.size(); ++i) {
      whole.results.push_back(ops::copy(b, implementation.outputs[i], op.results[i].strides()));
      if (!active.contains(op.results[i])) whole.constant_results.push_back(whole.results.back());
    }
  });
  Values results = whole.results;
  b.append(std::move(whole));
  return results;
}

bool only_shows_an_operand(const Op& op) {
  Aliases aliases;
  aliases.add(std::make_shared<const Op>(op));
  return std::ranges::count(op.args.tensors(), aliases.root(op.result())) > 0;
}

}  // namespace

const OpInfo kConstant = {.module = "prims", .name = "constant", .calls_first_argument = true};

Value emit_constant(Builder& b, nb::handle tensor) {
  Op op = b.draft(kConstant, {foreign(tensor)});
  Value value = op.results.emplace_back(b.new_value(type_of(tensor)));
  op.label = cat("constant_", value.name());
  b.append(std::move(op));
  return value;
}

nb::object emit_users_operator(Builder& b, nb::handle symbol, const Args& args, const ValueSet& active) {
  Trace names = b.scratch_trace();
  TraceEditor::Loan editor(names, among(args.tensors(), [&](const Value& x) { return active.contains(x); }));
  nb::object call = editor->to_python(args);
  nb::object described = as_users_code([&] { return symbol.attr("_infer")(editor.python(), call[0], call[1]); });
  std::vector<nb::object> flat = leaves(described);
  bool has_results = std::ranges::any_of(flat, [](const nb::object& leaf) { return nb::isinstance<Value>(leaf); });
  uint8_t effects = (is_true(symbol.attr("_is_random")) ? kRandom : 0) |
                    (is_true(symbol.attr("_has_effects")) || !has_results ? kExternal : 0);
  Op op = b.draft(call_record(Family::kLibrary, effects), with_callee(symbol, args));
  op.label = identifier(text_of(symbol.attr("name")));
  int position = -1;
  nb::object returned = map_leaves(described, [&](nb::handle leaf) {
    ++position;
    if (!nb::isinstance<Value>(leaf)) return nb::borrow(leaf);
    TensorType type = nb::cast<Value>(leaf).type();
    type.strides = preserved_strides(type);
    op.result_positions.push_back(position);
    return nb::cast(op.results.emplace_back(b.new_value(std::move(type))));
  });
  if (op.results.size() == flat.size()) op.result_positions.clear();
  b.append(std::move(op));
  return returned;
}

Executor users_executor(nb::handle executor) {
  auto implement = [held = foreign(executor)](Builder& b, const Op& op,
                                              const ValueSet& active) -> std::optional<Values> {
    nb::object executor = to_python(held, {});
    std::string key = cat(op.info->module, ".", op.info->name);
    if (!nb::cast<nb::set>(executor.attr("_claimable")).contains(key.c_str()) || only_shows_an_operand(op))
      return std::nullopt;
    auto is_active = [&](const Value& value) { return active.contains(value); };
    bool is_tracked = std::ranges::any_of(op.results, is_active);
    Trace names = b.scratch_trace();
    TraceEditor::Loan editor(names, among(op.args.tensors(), is_active));
    return as_users_code([&]() -> std::optional<Values> {
      nb::object claim = executor.attr("_claim")(editor.python(), op, is_tracked);
      if (claim.is_none()) return std::nullopt;
      if (is_true(claim)) return op.is(Family::kComposite) ? std::optional(emit_whole(b, op)) : std::nullopt;
      const Trace& implementation = nb::cast<const Trace&>(claim[0]);
      for (size_t i = 0; i < op.results.size(); ++i) {
        const Value& given = implementation.outputs[i];
        if (given && is_alike(given, op.results[i])) continue;
        reject(cat("the executor ", text_of(nb::repr(executor.attr("name"))), " gives ",
                   given ? cat(given.type()) : "no tensor", " for ", print(op)));
      }
      if (is_tracked) return emit_with_rule(b, op, implementation, claim[1], active);
      for (const OpRef& inner : implementation.ops) b.append(inner);
      Values results;
      b.no_grad = true;
      for (const Value& given : implementation.outputs)
        results.push_back(ops::copy(b, given, preserved_strides(given.type())));
      return results;
    });
  };
  return {.name = text_of(executor.attr("name")), .implement = implement, .is_users = true};
}

UsersPass UsersPass::from(nb::handle named_hook) { return {text_of(named_hook[0]), foreign(named_hook[1])}; }

Trace UsersPass::operator()(const Trace& trace, const ValueSet& active, nb::handle extras, bool keeps_types,
                            size_t saved_count) const {
  TraceEditor::Loan editor(trace, active);
  return as_users_code([&] {
    Trace result = nb::cast<Trace>(to_python(hook, {})(editor.python(), trace, *extras));
    auto refuse = [&](const std::string& reason) { reject(cat(name, " made an invalid trace: ", reason)); };
    bool is_backward = trace.name == "backward";
    auto fixed = static_cast<ptrdiff_t>(trace.inputs.size() - (is_backward ? saved_count : 0));
    size_t typed_outputs = keeps_types ? trace.outputs.size() - (is_backward ? 0 : saved_count) : 0;
    if (result.inputs.size() != trace.inputs.size() ||
        !std::equal(trace.inputs.end() - fixed, trace.inputs.end(), result.inputs.end() - fixed))
      refuse("its inputs have changed");
    if (result.outputs.size() != trace.outputs.size())
      refuse(cat("it returns ", result.outputs.size(), " tensors, and not ", trace.outputs.size()));
    Builder b(result);
    for (size_t i = 0; i < trace.outputs.size(); ++i) {
      Value& output = result.outputs[i];
      if (!output) refuse(cat("it returns None for ", trace.outputs[i].name()));
      if (i < typed_outputs && !is_alike(output, trace.outputs[i]))
        refuse(cat("it returns ", output.type(), " where the code that follows takes ", trace.outputs[i].type()));
      output = editor->fit(b, output, trace.outputs[i]);
    }
    try {
      verify(result);
    } catch (const InternalError& error) {
      refuse(error.what());
    }
    return result;
  });
}

}  // namespace fulmen::torch
