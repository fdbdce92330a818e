// What the tools that examine, profile and debug compiled code ask of ops and traces.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <bit>
#include <unordered_map>

#include "bindings/bindings.h"
#include "fusion/kernel.h"
#include "fusion/selections.h"
#include "ops/collectives.h"
#include "ops/matmul.h"
#include "passes/aliases.h"
#include "runtime/footprint.h"
#include "torch/arguments.h"
#include "torch/numbers/number_guards.h"
#include "torch/numbers/scalars.h"
#include "torch/operators.h"
#include "torch/runner/plan_runner.h"

namespace fulmen {
namespace {

using torch::Tensors;

// Symbols are known to Python by their printed names, `s0` and so on.
Numbers numbers_from(const nb::dict& symbols) {
  Numbers numbers;
  for (auto [name, number] : symbols) {
    size_t index = std::stoul(torch::text_of(name).substr(1));
    numbers.resize(std::max(numbers.size(), index + 1));
    numbers[index] = torch::symbol_value(number).value_or(0);
  }
  return numbers;
}

void find_floats(const Arg& arg, std::unordered_map<std::string, Arg>& symbols) {
  if (arg.is<SymbolicFloat>()) symbols[cat(arg.as<SymbolicFloat>().bits)] = arg;
  for (const Arg& item : arg.children()) find_floats(item, symbols);
}

void find_floats(const std::vector<OpRef>& ops, std::unordered_map<std::string, Arg>& symbols) {
  for (const OpRef& op : ops) {
    for (const Arg& arg : op->args.positional) find_floats(arg, symbols);
    for (const auto& [name, arg] : op->args.keywords) find_floats(arg, symbols);
    find_floats(op->body, symbols);
  }
}

// Gives a function from the packed numbers of a call to the symbols of these traces, by name.
nb::object symbol_reader(const std::vector<const Trace*>& traces) {
  std::unordered_map<std::string, Arg> symbols;
  for (const Trace* trace : traces) {
    for (const Expr& symbol : symbols_in(*trace)) symbols.emplace(cat(symbol), symbol);
    find_floats(trace->ops, symbols);
  }
  return nb::cpp_function([symbols](const nb::bytes& packed) {
    Numbers numbers(packed.size() / sizeof(int64_t));
    std::copy_n(packed.c_str(), packed.size(), reinterpret_cast<char*>(numbers.data()));
    nb::dict values;
    for (const auto& [name, symbol] : symbols) values[name.c_str()] = torch::python_number(symbol, numbers);
    return values;
  });
}

nb::dict traced_symbols(const OpRef& op) {
  std::unordered_map<std::string, Arg> floats;
  find_floats(std::vector{op}, floats);
  nb::dict values;
  for (const Expr& symbol : symbols_in(*op)) {
    std::string name = cat(symbol);
    int64_t value = symbol.estimate();
    values[name.c_str()] = floats.contains(name) ? nb::cast(std::bit_cast<double>(value)) : nb::cast(value);
  }
  return values;
}

nb::list integers(const Shape& exprs) {
  nb::list values;
  for (const Expr& expr : exprs) values.append(expr.estimate());
  return values;
}

// (name, printed type, sizes, strides, dtype, device), with the sizes that were traced.
nb::list layouts(const Values& values) {
  nb::list all;
  for (const Value& value : values) {
    all.append(nb::make_tuple(value.name(), cat(value.type()), integers(value.sizes()), integers(value.strides()),
                              torch::to_python(value.dtype()), torch::to_python(value.device())));
  }
  return all;
}

nb::tuple arguments(const Op& op, const nb::dict& tensors, const nb::dict& symbols) {
  Numbers numbers = numbers_from(symbols);
  torch::TensorSource by_name = [&](const Value& value) -> nb::object { return tensors[value.name().c_str()]; };
  nb::list args;
  nb::dict kwargs;
  for (const Arg& arg : op.args.positional) args.append(torch::to_python(arg, by_name, &numbers));
  for (const auto& [name, arg] : op.args.keywords) kwargs[name.c_str()] = torch::to_python(arg, by_name, &numbers);
  return nb::make_tuple(args, kwargs);
}

bool overwrites(const Op& op) {
  if (!op.is(Family::kFusion))
    return op.has(kWrites) || std::ranges::any_of(op.body, [](const OpRef& inner) { return overwrites(*inner); });
  return std::ranges::any_of(fusion::fusion_of(op).destinations, [](int argument) { return argument != loops::kNone; });
}

void collect_generators(const Op& op, nb::list& found) {
  for (const OpRef& inner : op.body) collect_generators(*inner, found);
  if (op.has(kRandom)) found.append(torch::to_python(op.args.keyword("generator"), {}));
}

// For each op, its verdicts.
nb::list selections(const Trace& trace) {
  nb::list all;
  const auto* record = dynamic_cast<const fusion::Selections*>(trace.attachment.get());
  if (record == nullptr) return all;
  for (const kernels::Selection& selection : record->all) {
    nb::list verdicts;
    for (const kernels::Verdict& each : selection.verdicts)
      verdicts.append(nb::make_tuple(each.name, each.configuration, each.time, each.refusal));
    all.append(nb::make_tuple(selection.op, verdicts));
  }
  return all;
}

// (a, b, bias, is_transposed), or None if the call is no matmul.
nb::object matmul_operands(const Op& call) {
  std::optional<ops::Matmul> matmul = ops::matmul_of_call(call);
  if (!matmul) return nb::none();
  return nb::make_tuple(matmul->a, matmul->b, matmul->bias ? nb::cast(matmul->bias) : nb::none(),
                        matmul->is_transposed);
}

void bind_ops(nb::module_& module) {
  module.def("operands", [](const Op& op) { return layouts(op.args.tensors()); });
  module.def("results", [](const Op& op) { return layouts(op.results); });
  module.def("origin", [](const Op& op) {
    return nb::make_tuple(op.line.file ? *op.line.file : "", op.line.line, op.line.operation);
  });
  module.def("is_opaque",
             [](const Op& op) { return dynamic_cast<const torch::Prediction*>(op.attachment.get()) != nullptr; });
  module.def("is_view", &is_view);
  module.def("communicates",
             [](const Op& op) { return collectives::is_collective(op) || collectives::communicates(op); });
  module.def("target", [](const Op& op) { return op.info->target; });
  module.def("matmul", &matmul_operands);
  module.def("traced_symbols", &traced_symbols);
  module.def("is_library", [](const Op& op) { return op.is(Family::kLibrary); });
  module.def("generators", [](const Op& op) {
    nb::list found;
    collect_generators(op, found);
    return found;
  });
  module.def("overwrites", &overwrites);
  module.def("refusals", [](const Op& op) { return fusion::fusion_of(op).refusals; });
  module.def("accessed_elements",
             [](const Op& op, const nb::dict& symbols) { return accessed_elements(op, numbers_from(symbols)); });
  module.def("function", [](const Op& op) { return nb::borrow(torch::function_of(*op.info)); });
  module.def("arguments", &arguments);
  module.def("result_positions", [](const Op& op) { return op.result_positions; });
}

// Runs a trace as a warm call would, but for CUDA graphs, and shows each kernel and call to Python.
class WatchedRunner {
 public:
  explicit WatchedRunner(const Trace& trace) : runner_(trace) {
    for (const OpRef& op : trace.ops) positions_.emplace(op.get(), positions_.size());
  }

  nb::list run(nb::list inputs, const nb::dict& symbols, nb::handle before, nb::handle after) const {
    Tensors tensors;
    for (nb::handle input : inputs) tensors.push_back(nb::borrow(input));
    inputs.clear();  // So that each is freed after its last use.
    auto watch = [&](const Plan::Step& step, const Tensors& registers, const std::function<void()>& execute) {
      if (step.kind == Plan::Step::kView) return execute();
      auto pick = [&](const std::vector<int>& indices) {
        nb::list picked;
        for (int index : indices) picked.append(registers[index]);
        return picked;
      };
      size_t position = positions_.at(step.op.get());
      nb::list operands = pick(step.args);
      before(position, operands);
      execute();
      after(position, operands, pick(step.results));
    };
    return torch::to_list(runner_.run(std::move(tensors), numbers_from(symbols), {}, watch));
  }

 private:
  torch::PlanRunner runner_;
  std::unordered_map<const Op*, size_t> positions_;
};

}  // namespace

void bind_inspection(nb::module_& parent) {
  nb::module_ module = parent.def_submodule("_inspection");
  bind_ops(module);
  module.def("inputs", [](const Trace& trace) { return layouts(trace.inputs); });
  module.def("outputs", [](const Trace& trace) { return layouts(trace.outputs); });
  module.def("provenance", [](const Trace& trace) { return trace.provenance; });
  module.def("selections", &selections);
  module.def("symbol_reader", &symbol_reader);
  module.def("estimate_memory", [](const std::vector<const Trace*>& segments) {
    MemoryEstimate estimate = estimate_memory(segments);
    return nb::make_tuple(estimate.peak, estimate.changes);
  });
  nb::class_<WatchedRunner>(module, "WatchedRunner").def(nb::init<const Trace&>()).def("run", &WatchedRunner::run);
}

}  // namespace fulmen
