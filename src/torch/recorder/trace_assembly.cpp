// From the lines of a trace as Python left them to a trace.
#include <algorithm>

#include "passes/autodiff/autodiff.h"
#include "torch/arguments.h"
#include "torch/bridge.h"
#include "torch/operators.h"
#include "torch/recorder/trace_editor.h"
#include "torch/tensor.h"
#include "torch/users_fault.h"

namespace fulmen::torch {
namespace {

bool is_interchangeable(const Value& a, const Value& b) {
  return a == b || (is_alike(a, b) && same_layout(a.type(), b.type()));
}

Args with_operands(const Args& args, const Values& operands) {
  auto next = operands.begin();
  return args.with_tensors([&](const Value&) { return *next++; });
}

}  // namespace

class TraceEditor::Assembly {
 public:
  Assembly(TraceEditor& editor, Trace& trace) : editor_(editor), b_(trace) {
    for (const Value& input : trace.inputs) define(input, input);
  }

  void add(const Line& line) {
    if (line.origin) b_.at(*line.origin);
    if (!line.operands.is_none()) {
      user_ = [&line] { return print(*line.origin); };
      Values operands;
      for (nb::handle leaf : line.operands) operands.push_back(lookup(leaf));
      Op placed{.results = apply(line.origin, operands), .result_positions = line.origin->result_positions};
      return bind(line.outputs, placed.results_by_position());
    }
    user_ = [&line] { return text_of(line.function.attr("__self__").attr("name")); };
    nb::object arguments = map_leaves(nb::make_tuple(line.args, line.kwargs), [&](nb::handle leaf) {
      Value value = lookup(leaf);
      return value ? nb::cast(value) : nb::borrow(leaf);
    });
    Values results;
    for (const nb::object& leaf : leaves(record(line.function, arguments, line.origin.get())))
      results.push_back(nb::isinstance<Value>(leaf) ? nb::cast<Value>(leaf) : Value());
    bind(line.outputs, results);
  }

  Value output(nb::handle leaf) {
    user_ = [] { return "the return statement"; };
    if (!leaf.is_none() && !nb::isinstance<Value>(leaf) && !is_tensor(leaf))
      reject(cat("a trace returns tensors, not ", text_of(nb::repr(leaf))));
    return lookup(leaf);
  }

 private:
  void define(const Value& name, const Value& value) {
    meanings_[name] = value;
    defined_.insert(value);
  }

  void bind(const std::vector<nb::object>& names, const Values& results) {
    for (size_t i = 0; i < names.size(); ++i) {
      if (!nb::isinstance<Value>(names[i])) continue;
      auto name = nb::cast<Value>(names[i]);
      if (i >= results.size() || !results[i]) reject(cat(user_(), " gives no tensor for ", name.name()));
      define(name, results[i]);
    }
  }

  Value lookup(nb::handle leaf) {
    if (!nb::isinstance<Value>(leaf)) return editor_.operand(b_, leaf);
    auto found = meanings_.find(nb::cast<Value>(leaf));
    if (found == meanings_.end())
      reject(cat(nb::cast<Value>(leaf).name(), " is used before it is defined, by ", user_()));
    return found->second;
  }

  nb::object record(nb::handle function, nb::handle arguments, const Op* origin) {
    Recording recording = editor_.record(function, arguments[0], arguments[1], origin);
    if (!recording.result.is_valid())
      bridge().reject_call(nb::cast(&editor_), user_().c_str(), function, arguments[0], arguments[1]);
    for (const OpRef& op : recording.ops) append(op);
    return recording.result;
  }

  void append(const OpRef& op) {
    defined_.insert(op->results.begin(), op->results.end());
    propagate_requires_grad(*op, editor_.active_);
    b_.append(op);
  }

  Values record_again(const Op& op, const Values& operands) {
    if (op.is(Family::kFusion) || op.has(kWrites)) {
      auto describe = [](const Value& value) { return cat(value.type()); };
      reject(cat(print(op), " cannot take operands of other types or layouts: ", join(operands, ", ", describe)));
    }
    nb::object returned = record(function_of(*op.info), editor_.to_python(with_operands(op.args, operands)), &op);
    Values results;
    for (const nb::object& result : results_of(op, returned)) results.push_back(nb::cast<Value>(result));
    return results;
  }

  // The op's results, for these operands.
  Values apply(const OpRef& op, Values operands) {
    Values originals = op->args.tensors();
    for (size_t i = 0; i < operands.size(); ++i) operands[i] = editor_.fit(b_, operands[i], originals[i]);
    if (!std::ranges::equal(operands, originals, is_interchangeable)) return record_again(*op, operands);
    auto is_active = [&](const Value& value) { return editor_.active_.contains(value); };
    bool has_same_gradients = std::ranges::equal(operands, originals, {}, is_active, is_active);
    if (!has_same_gradients && !op->constant_results.empty()) return record_again(*op, operands);

    Op copy = *op;
    copy.args = with_operands(op->args, operands);
    auto is_defined = [&](const Value& value) { return defined_.contains(value); };
    bool keeps_values = has_same_gradients && std::ranges::none_of(op->results, is_defined);
    if (keeps_values && operands == originals) {
      append(op);
      return op->results;
    }
    if (op->is(Family::kComposite)) {
      copy.body = b_.collect([&] { copy.results = apply_body(*op, operands); });
    } else if (op->is(Family::kFusion)) {
      if (!keeps_values) reject(cat(op->label, " is in the trace twice"));
      copy = *rebound_fusion(op, operands);
    } else if (!keeps_values) {
      for (Value& result : copy.results) result = b_.new_value(result.type());
    }
    for (Value& constant : copy.constant_results)
      constant = copy.results[std::ranges::find(op->results, constant) - op->results.begin()];
    Values results = copy.results;
    append(std::make_shared<const Op>(std::move(copy)));
    return results;
  }

  // A tensor that the op took twice may now be two.
  Values apply_body(const Op& op, const Values& operands) {
    Values originals = op.args.tensors();
    ValueMap<Value> inner;
    for (size_t i = 0; i < operands.size(); ++i) {
      if (inner.emplace(originals[i], operands[i]).first->second != operands[i]) return record_again(op, operands);
    }
    auto meaning = [&](const Value& value) { return inner.at(value); };
    for (const OpRef& child : op.body) {
      Values results = apply(child, child->args.with_tensors(meaning).tensors());
      for (size_t i = 0; i < results.size(); ++i) inner[child->results[i]] = results[i];
    }
    Values results;
    std::ranges::transform(op.results, std::back_inserter(results), meaning);
    return results;
  }

  static OpRef rebound_fusion(const OpRef& op, const Values& operands) {
    Rewriter rewriter({});
    Values originals = op->args.tensors();
    for (size_t i = 0; i < operands.size(); ++i) rewriter.replace(originals[i], operands[i]);
    return rewriter.rebound(op);
  }

  TraceEditor& editor_;
  Builder b_;
  ValueMap<Value> meanings_;  // What each name in the lines stands for by now.
  ValueSet defined_;
  std::function<std::string()> user_;  // The line being added, for messages.
};

Trace TraceEditor::assemble(Values inputs, std::span<const Line> lines, nb::handle outputs) {
  Trace trace = names_.without_ops();
  trace.inputs = std::move(inputs);
  trace.outputs.clear();
  Assembly assembly(*this, trace);
  for (const Line& line : lines) assembly.add(line);
  for (nb::handle output : outputs) trace.outputs.push_back(assembly.output(output));
  return trace;
}

}  // namespace fulmen::torch
