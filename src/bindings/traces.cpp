#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "bindings/bindings.h"
#include "passes/aliases.h"
#include "runtime/without_gpu.h"
#include "torch/arguments.h"
#include "torch/numbers/number_guards.h"
#include "torch/operators.h"
#include "torch/recorder/trace_editor.h"
#include "torch/runner/plan_runner.h"

namespace fulmen {
namespace {

using torch::TraceEditor;

nb::object fusion_function(const OpRef& fusion) {
  Trace trace{.inputs = fusion->args.tensors(), .ops = {fusion}, .outputs = fusion->results};
  auto runner = std::make_shared<torch::PlanRunner>(trace);
  return nb::cpp_function([runner](const nb::args& args, const nb::kwargs& symbols) -> nb::object {
    if (args.size() != runner->plan().input_count) throw nb::type_error("wrong number of tensors for this fusion");
    Numbers numbers;
    for (auto [name, number] : symbols) {
      size_t index = std::stoul(torch::text_of(name).substr(1));
      numbers.resize(std::max(numbers.size(), index + 1));
      numbers[index] = torch::symbol_value(number).value_or(0);
    }
    torch::Tensors results = runner->run(torch::leaves(args), numbers);
    return results.size() == 1 ? results[0] : nb::tuple(torch::to_list(results));
  });
}

// With None for each returned leaf that is not a result.
nb::list results_by_position(const Op& op) {
  nb::list results;
  for (const Value& result : op.results_by_position()) results.append(result ? nb::cast(result) : nb::none());
  return results;
}

void bind_values_and_ops(nb::module_& module) {
  nb::class_<Value>(module, "Value")
      .def_prop_ro("name", [](const Value& value) { return value.name(); })
      .def_prop_ro("dtype", [](const Value& value) { return torch::to_python(value.dtype()); })
      .def_prop_ro("device", [](const Value& value) { return torch::to_python(value.device()); })
      .def(
          "__eq__", [](const Value& a, const Value& b) { return a == b; }, nb::is_operator())
      .def("__hash__", [](const Value& value) { return value.hash() >> 4; });

  nb::class_<Op>(module, "Op")
      .def_prop_ro("name", [](const Op& op) { return op.label.empty() ? op.info->name : op.label; })
      .def_prop_ro("module", [](const Op& op) { return op.info->module; })
      .def_prop_ro("target", [](const Op& op) { return op.info->target; })
      .def_prop_ro("function", [](const Op& op) { return torch::function_of(*op.info); })
      .def_prop_ro(
          "callee",
          [](const Op& op) { return op.info->calls_first_argument ? torch::to_python(op.args[0], {}) : nb::none(); })
      .def_prop_ro("argument_count",
                   [](const Op& op) { return op.args.positional.size() - (op.info->calls_first_argument ? 1 : 0); })
      .def_prop_ro("operands", [](const Op& op) { return op.args.tensors(); })
      .def_prop_ro("results", &results_by_position)
      .def_prop_ro("line", [](const Op& op) { return nb::make_tuple(op.line.file ? *op.line.file : "", op.line.line); })
      .def_prop_ro("is_fusion", [](const Op& op) { return op.is(Family::kFusion); })
      .def_prop_ro("is_view", [](const Op& op) { return is_view(op); })
      .def_prop_ro("is_effectful", &Op::is_effectful)
      .def_ro("body", &Op::body)
      .def("kernel_source", [](const Op& op) { return load_kernels({&op})[0]->source(); })
      .def("fusion_function", &fusion_function)
      .def("__str__", [](const Op& op) { return print(op); });
}

Trace assemble(TraceEditor& editor, const std::string& name, Values inputs, nb::handle lines, nb::handle outputs) {
  std::vector<TraceEditor::Line> parsed;
  for (nb::handle line : lines) {
    OpRef origin = line[0].is_none() ? nullptr : nb::cast<OpRef>(line[0]);
    parsed.push_back({origin, line[2], line[1], line[3], line[4], torch::leaves(line[5])});
  }
  Trace trace = editor.assemble(std::move(inputs), parsed, outputs);
  trace.name = name;
  return trace;
}

void bind_editor(nb::module_& module) {
  nb::class_<TraceEditor>(module, "TraceEditor")
      .def(nb::init<const Trace&>())
      .def("sizes", [](const TraceEditor& editor, const Value& value) { return editor.to_python(Arg(value.sizes())); })
      .def("strides",
           [](const TraceEditor& editor, const Value& value) { return editor.to_python(Arg(value.strides())); })
      .def("annotation", [](const TraceEditor&, const Value& value) { return cat(value.name(), ": ", value.type()); })
      .def("requires_grad", &TraceEditor::requires_grad)
      .def("arguments",
           [](const TraceEditor& editor, const Op& op) {
             Args args = op.args;
             if (op.info->calls_first_argument) args.positional.erase(args.positional.begin());
             return editor.to_python(args);
           })
      .def("keyword_symbols",
           [](const TraceEditor& editor, const Trace& trace) {
             nb::dict symbols;
             for (const Expr& symbol : keyword_symbols(trace))
               symbols[cat(symbol).c_str()] = editor.to_python(Arg(symbol));
             return symbols;
           })
      .def("new_value", &TraceEditor::new_value, nb::arg(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg())
      .def(
          "record",
          [](TraceEditor& editor, nb::handle function, nb::handle args, nb::handle kwargs, const Op* origin) {
            auto [ops, result] = editor.record(function, args, kwargs, origin);
            return result.is_valid() ? nb::object(nb::make_tuple(ops, result)) : nb::none();
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def("assemble", &assemble);
}

}  // namespace

void bind_traces(nb::module_& module) {
  bind_values_and_ops(module);
  bind_editor(module);
  nb::class_<Trace>(module, "Trace")
      .def(nb::init<>())
      .def_ro("name", &Trace::name)
      .def_ro("provenance", &Trace::provenance)
      .def_ro("ops", &Trace::ops)
      .def_prop_ro("inputs", [](const Trace& trace) { return trace.inputs; })
      .def_prop_ro("outputs", [](const Trace& trace) { return trace.outputs; })
      .def("with_provenance",
           [](Trace trace, std::string provenance) {
             trace.provenance = std::move(provenance);
             return trace;
           })
      .def("__str__", [](const Trace& trace) { return print(trace); })
      .def("compile_for_cuda", &compile_trace_for_cuda, nb::arg("architecture"), nb::arg("with_gradients") = false);
}

}  // namespace fulmen
