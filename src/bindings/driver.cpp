#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include <array>

#include "bindings/bindings.h"
#include "driver/autograd/backward_task.h"
#include "driver/compiled_function.h"
#include "driver/stages/recorded_call.h"
#include "driver/tracer/closed_trace.h"
#include "runtime/kernels/system_fault.h"
#include "torch/arguments.h"
#include "torch/bridge.h"
#include "torch/recorder/expansion.h"
#include "torch/users_fault.h"

namespace fulmen {
namespace {

using driver::CompiledFunction;
using driver::CompiledTrace;
using driver::Stage;

torch::Tensors tensors_from(nb::handle sequence) {
  torch::Tensors tensors;
  for (nb::handle item : sequence) tensors.push_back(item.is_none() ? nb::object() : nb::borrow(item));
  return tensors;
}

nb::list reasons(const std::vector<GuardFailure>& failures) {
  nb::list all;
  for (const auto& [reason, line] : failures)
    all.append(nb::make_tuple(reason, line.file ? *line.file : "", line.line));
  return all;
}

Executor executor_from(nb::handle executor) {
  auto name = nb::cast<std::string>(executor.attr("name"));
  if (nb::hasattr(executor, "follows_fusion")) {
    bool follows_fusion = torch::is_true(executor.attr("follows_fusion"));
    auto run = [pass = torch::UsersPass::from(executor), follows_fusion](const Trace& trace,
                                                                         std::optional<size_t> saved_count) {
      return pass(trace, {}, nb::make_tuple(saved_count), true, follows_fusion ? saved_count.value_or(0) : 0);
    };
    return {.name = name, .pass = run, .follows_fusion = follows_fusion};
  }
  if (nb::hasattr(executor, "_implementations"))
    return torch::python_executor(name, nb::cast<nb::dict>(executor.attr("_implementations")));
  if (!nb::hasattr(executor, "_fuses")) return torch::users_executor(executor);
  nb::object fuses = executor.attr("_fuses");
  return {.name = name,
          .fuses = nb::cast<std::string>(fuses) == "cuda" ? Device::kCuda : Device::kCpu,
          .is_available = [check = torch::foreign(executor.attr("_is_available"))] {
            return torch::is_true(torch::to_python(check, {})());
          }};
}

// `given` is a `fulmen._function.Options`.
driver::Options options_from(nb::handle executors, nb::handle hooks, nb::dict lookasides, nb::handle given) {
  driver::Options options{.lookasides = std::move(lookasides),
                          .fullgraph = nb::cast<bool>(given.attr("fullgraph")),
                          .uses_cache = nb::cast<bool>(given.attr("uses_cache")),
                          .compilation_limit = nb::cast<size_t>(given.attr("recompile_limit")),
                          .arguments_vary = nb::cast<bool>(given.attr("arguments_vary")),
                          .sizes_vary = nb::cast<bool>(given.attr("sizes_vary")),
                          .keeps_log = nb::cast<bool>(given.attr("debug").attr("record_interpreter_history")),
                          .shows_progress = nb::cast<bool>(given.attr("debug").attr("show_interpreter_progress")),
                          .only_rehearses = nb::cast<bool>(given.attr("only_rehearses")),
                          .writes_to_scratch = nb::cast<bool>(given.attr("writes_to_scratch"))};
  options.backends.stand_in_for = hooks.attr("stand_in_finder")();
  for (nb::handle executor : executors) options.backends.executors.push_back(executor_from(executor));
  options.backends.memory_budget = nb::cast<std::optional<double>>(given.attr("memory_budget"));
  options.backends.pads_caches = nb::cast<bool>(given.attr("pads_caches"));
  for (nb::handle transform : hooks.attr("early")())
    options.backends.transforms.push_back(torch::UsersPass::from(transform));
  for (nb::handle pass : hooks.attr("late")()) options.backends.executors.push_back(executor_from(pass));
  if (!nb::tuple(given.attr("transforms")).empty()) options.backends.hooks = nb::weakref(hooks);
  using Use = torch::GraphPool::Use;
  auto cuda_graphs = nb::cast<std::optional<bool>>(given.attr("cuda_graphs"));
  options.backends.cuda_graphs->use = !cuda_graphs   ? Use::kWhereLaunchesDominate
                                      : *cuda_graphs ? Use::kAlways
                                                     : Use::kNever;
  return options;
}

void bind_compiled_trace(nb::module_& module) {
  nb::class_<driver::AutogradNode>(module, "AutogradNode")
      .def("backward", [](driver::AutogradNode& node, nb::handle cotangents) {
        return torch::to_list(node.backward(tensors_from(cotangents)));
      });
  nb::class_<driver::TaskOwner>(module, "TaskOwner").def("__call__", [](driver::TaskOwner& owner) {
    owner.task.reset();
  });
  nb::class_<CompiledTrace>(module, "CompiledTrace")
      .def("forward_traces", &CompiledTrace::forward_traces)
      .def("backward_traces", &CompiledTrace::backward_traces)
      .def_prop_ro("has_run_backward", &CompiledTrace::has_run_backward)
      .def_prop_ro("output_count", &CompiledTrace::output_count);
}

// The callable is an attribute of the Python subclass, where the garbage collector can see it.
PyObject* call_compiled(PyObject* self, PyObject* args, PyObject* kwargs) {
  static nb::handle wrapped = PyUnicode_InternFromString("__wrapped__");
  try {
    if (!nb::inst_ready(self)) throw std::runtime_error("this compiled function was never initialised");
    nb::object keywords = kwargs == nullptr ? nb::dict() : nb::borrow(kwargs);
    return nb::inst_ptr<CompiledFunction>(self)->call(nb::getattr(self, wrapped), args, keywords).release().ptr();
  } catch (nb::python_error& error) {
    error.restore();
  } catch (torch::UsersFault& fault) {
    fault.error.restore();
  } catch (const kernels::SystemFault& fault) {
    raise_os_error(fault);
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(torch::bridge().internal_error.ptr(), error.what());
  } catch (...) {
    PyErr_SetString(torch::bridge().internal_error.ptr(), "an op was given arguments that its rule declines");
  }
  return nullptr;
}

}  // namespace

void bind_driver(nb::module_& module) {
  nb::register_exception_translator([](const std::exception_ptr& thrown, void* /*payload*/) {
    try {
      std::rethrow_exception(thrown);
    } catch (torch::UsersFault& fault) {
      fault.error.restore();
    }
  });
  bind_compiled_trace(module);
  nb::class_<driver::ClosedTrace>(module, "ClosedTrace")
      .def("copy", [](const driver::ClosedTrace& code) { return code; })
      .def("run", [](const driver::ClosedTrace& code, nb::handle operands,
                     nb::handle numbers) { return torch::to_list(code.run(tensors_from(operands), numbers)); })
      .def_prop_ro("op_count", [](const driver::ClosedTrace& code) { return code.trace.ops.size(); })
      .def_rw("compiled", &driver::ClosedTrace::compiled);
  using driver::RecordedCall;
  nb::class_<RecordedCall>(module, "RecordedCall")
      .def_static("leaves", [](nb::handle arguments) { return torch::to_list(torch::leaves(arguments)); })
      .def("took_same_way", &RecordedCall::took_same_way)
      .def("repeat", [](const RecordedCall& call, nb::handle leaves) { call.repeat(tensors_from(leaves)); })
      .def_prop_ro("is_random", &RecordedCall::is_random)
      .def_prop_ro("has_only_late_effects", &RecordedCall::has_only_late_effects);
  nb::class_<Stage>(module, "Stage")
      .def_prop_ro("compiled_trace", [](const Stage& stage) { return stage.segment.compiled; })
      .def_prop_ro("prologue", [](const Stage& stage) { return stage.prologue.print(stage.number_guards.print()); })
      .def_prop_ro("epilogue", [](const Stage& stage) { return stage.epilogue ? stage.epilogue->print() : ""; })
      .def_prop_ro("eager_call_line",
                   [](const Stage& stage) {
                     return nb::make_tuple(stage.call_line.file ? *stage.call_line.file : "", stage.call_line.line);
                   })
      .def_prop_ro("eager_call", [](const Stage& stage) { return stage.call ? stage.call->name() : ""; });

  static const std::array<PyType_Slot, 2> kSlots = {{{Py_tp_call, reinterpret_cast<void*>(call_compiled)}, {}}};
  nb::class_<CompiledFunction>(module, "CompiledFunction", nb::type_slots(kSlots.data()))
      .def("__init__",
           [](CompiledFunction* self, nb::handle executors, nb::handle hooks, nb::dict lookasides, nb::handle options) {
             new (self) CompiledFunction(options_from(executors, hooks, std::move(lookasides), options));
           })
      .def("__init__",
           [](CompiledFunction* self, const driver::ClosedTrace& part) { new (self) CompiledFunction(*part.options); })
      .def_prop_ro("_captures", [](const CompiledFunction& self) { return self.cuda_graphs().captures; })
      .def_prop_ro("_replays", [](const CompiledFunction& self) { return self.cuda_graphs().replays; })
      .def_prop_ro("_timings", &CompiledFunction::timings)
      .def_prop_ro("_history", &CompiledFunction::last_log)
      .def_prop_ro("_hits", &CompiledFunction::hits)
      .def_prop_ro("_misses", &CompiledFunction::misses)
      .def_prop_ro("_recompilations", [](const CompiledFunction& self) { return reasons(self.recompilations()); })
      .def_prop_ro("_fallbacks", [](const CompiledFunction& self) { return reasons(self.fallbacks()); })
      .def_prop_ro("_last_stages", &CompiledFunction::last_stages);
}

}  // namespace fulmen
