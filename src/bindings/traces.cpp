#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/bindings.h"
#include "torch/number_guards.h"
#include "torch/plan_runner.h"

namespace fulmen {
namespace {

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

}  // namespace

void bind_traces(nb::module_& module) {
  nb::class_<Op>(module, "Op")
      .def_prop_ro("name", [](const Op& op) { return op.label.empty() ? op.info->name : op.label; })
      .def_prop_ro("module", [](const Op& op) { return op.info->module; })
      .def_prop_ro("is_fusion", [](const Op& op) { return op.is(Family::kFusion); })
      .def_ro("body", &Op::body)
      .def("kernel_source", [](const Op& op) { return load_kernels({&op})[0]->source(); })
      .def("fusion_function", &fusion_function)
      .def("__str__", [](const Op& op) { return print(op); });

  nb::class_<Trace>(module, "Trace")
      .def_ro("name", &Trace::name)
      .def_ro("ops", &Trace::ops)
      .def("__str__", [](const Trace& trace) { return print(trace); })
      .def("compile_for_cuda", &compile_for_cuda);
}

}  // namespace fulmen
