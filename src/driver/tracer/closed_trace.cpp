#include "driver/tracer/closed_trace.h"

#include <algorithm>
#include <bit>

#include "passes/aliases.h"
#include "passes/autodiff/derivatives.h"
#include "passes/simplify/flatten.h"
#include "passes/simplify/instantiate.h"
#include "passes/simplify/substitute_sizes.h"
#include "torch/arguments.h"

namespace fulmen::driver {
namespace {

// A float's symbol holds its bits.
Expr integer_of(const Arg& number) {
  if (number.is<double>()) return std::bit_cast<int64_t>(number.as<double>());
  return number.is_float() ? number.as<SymbolicFloat>().bits : number.as<Expr>();
}

void add_float_symbols(const Arg& arg, std::unordered_set<Expr>& found) {
  if (arg.is<SymbolicFloat>()) found.insert(integer_of(arg));
  if (!arg.is<Arg::List>()) return;
  for (const Arg& item : arg.as<Arg::List>()) add_float_symbols(item, found);
}

void add_float_symbols(const std::vector<OpRef>& ops, std::unordered_set<Expr>& found) {
  for (const OpRef& op : ops) {
    add_float_symbols(op->args.positional, found);
    for (const auto& [name, arg] : op->args.keywords) add_float_symbols(arg, found);
    add_float_symbols(op->body, found);
  }
}

std::vector<Arg> symbolic_numbers(const Trace& trace) {
  std::unordered_set<Expr> floats;
  add_float_symbols(trace.ops, floats);
  Trace with_inputs = trace;
  with_inputs.ops.push_back(std::make_shared<const Op>(Op{.results = trace.inputs}));
  std::vector<Arg> numbers;
  for (const Expr& symbol : symbols_in(with_inputs))
    numbers.push_back(floats.contains(symbol) ? Arg(SymbolicFloat{symbol}) : Arg(symbol));
  return numbers;
}

std::unordered_map<int, Expr> by_index(const std::vector<Arg>& symbols, nb::handle numbers) {
  Args given = torch::args_from(numbers, nb::dict(), {});
  std::unordered_map<int, Expr> values;
  for (size_t i = 0; i < symbols.size(); ++i) values[symbol_index(integer_of(symbols[i]))] = integer_of(given[i]);
  return values;
}

}  // namespace

// Views are taken again, so that only values that own their memory are captured.
ClosedTrace::ClosedTrace(const Trace& outer, const Trace& open, Values& captured) : trace(open.without_ops()) {
  Aliases aliases(outer);
  ValueSet known;
  for (const Value& value : free_values(open)) {
    if (known.insert(aliases.root(value)).second) captured.push_back(aliases.root(value));
    for (const OpRef& view : aliases.path(value)) {
      if (known.insert(view->result()).second) trace.ops.push_back(view);
    }
  }
  trace.inputs.insert(trace.inputs.begin(), captured.begin(), captured.end());
  trace.ops.insert(trace.ops.end(), open.ops.begin(), open.ops.end());
  trace = SizeSubstitution().apply(trace);
  symbols = symbolic_numbers(trace);
}

Values ClosedTrace::record(Builder& b, const Values& operands, nb::handle numbers) const {
  return instantiate(b, trace, operands, by_index(symbols, numbers));
}

torch::Tensors ClosedTrace::run(const torch::Tensors& operands, nb::handle numbers) const {
  Numbers values;
  for (const auto& [index, value] : by_index(symbols, numbers)) {
    values.resize(std::max<size_t>(values.size(), index + 1));
    values[index] = value.value();
  }
  ValueMap<nb::object> tensors;
  for (size_t i = 0; i < operands.size(); ++i) tensors[trace.inputs[i]] = operands[i];
  // PyTorch differentiates an assignment only in place.
  auto is_whole = [](const Op& op) {
    return (op.info->derivative || op.info->decompose) && op.info->target != "aten::copy";
  };
  torch::Modes modes = torch::Modes::current();
  for (const OpRef& op : flatten(trace, is_whole).ops) {
    torch::ModeScope scope(modes, modes.without_autocast().with_grad(modes.grad && !op->no_grad));
    Values read = op->args.tensors();
    auto tensor = [&](size_t i) -> nb::handle { return tensors.at(read[i]); };
    torch::Tensors results = torch::results_of(*op, torch::PreparedCall(op)(tensor, values));
    for (size_t i = 0; i < results.size(); ++i) tensors[op->results[i]] = results[i];
  }
  torch::Tensors outputs;
  for (const Value& output : trace.outputs) outputs.push_back(tensors.at(output));
  return outputs;
}

}  // namespace fulmen::driver
