// A private entry to the interpreter alone, with a tracer written in Python. The interpreter's tests use it.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "base/error.h"
#include "interpreter/capture.h"

namespace fulmen {
namespace {

using interpreter::CallKind;

// Forwards to a Python object. Its computations happen at once, so a proxy is its own result.
class ScriptedTracer final : public interpreter::TensorTracer {
 public:
  explicit ScriptedTracer(nb::object script) : script_(std::move(script)), tensor_type_(script_.attr("tensor_type")) {}

  interpreter::Capture* capture = nullptr;
  std::vector<std::pair<Slot, nb::object>> results;

  bool is_tensor(nb::handle object) const override {
    return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(tensor_type_.ptr())) != 0;
  }
  bool is_proxy(nb::handle object) const override {
    return is_tensor(object) && !adopted_.contains(nb::int_(address(object)));
  }
  interpreter::TensorGuard adopt(nb::handle tensor, Slot /*slot*/, const std::string& name,
                                 const interpreter::Origin& /*origin*/) override {
    adopted_.add(nb::int_(address(tensor)));
    const nb::object matches = script_.attr("adopt")(tensor, name);
    return {[matches](nb::handle other) { return nb::cast<bool>(matches(other)); }, name,
            [](nb::handle) { return "another tensor"; }};
  }
  Slot result_slot(nb::handle proxy) override {
    return results.emplace_back(capture->new_slot(), nb::borrow(proxy)).first;
  }
  nb::handle visible_type(nb::handle tensor) const override { return tensor.type(); }
  std::optional<nb::object> get_attribute(nb::handle tensor, nb::handle name) override {
    return nb::getattr(tensor, name);
  }
  void set_attribute(nb::handle tensor, nb::handle name, nb::handle value) override {
    nb::setattr(tensor, name, value);
  }
  CallKind classify(nb::handle callable) override { return nb::cast<CallKind>(script_.attr("classify")(callable)); }
  nb::object call(nb::handle callable, nb::handle args, nb::handle kwargs) override {
    return checked(PyObject_Call(callable.ptr(), args.ptr(), kwargs.ptr()));
  }

 private:
  static uintptr_t address(nb::handle object) { return reinterpret_cast<uintptr_t>(object.ptr()); }

  nb::object script_;
  nb::object tensor_type_;
  nb::set adopted_;
};

struct Recording {
  interpreter::Prologue prologue;
  interpreter::Epilogue epilogue;
  std::vector<std::pair<Slot, nb::object>> results;
  Slot slot_count = 0;

  Slots inputs(nb::handle callable, nb::handle args, nb::handle kwargs) const {
    Slots slots(slot_count);
    slots[interpreter::kCallableSlot] = nb::borrow(callable);
    slots[interpreter::kArgsSlot] = nb::borrow(args);
    slots[interpreter::kKwargsSlot] = nb::borrow(kwargs);
    return slots;
  }

  std::optional<std::string> failure(nb::handle callable, const nb::tuple& args, const nb::dict& kwargs) const {
    Slots slots = inputs(callable, args, kwargs);
    GuardFailure failure;
    if (prologue.run(slots, &failure)) return std::nullopt;
    return cat(failure.reason, " (", failure.line, ")");
  }

  nb::object replay(nb::handle callable, const nb::tuple& args, const nb::dict& kwargs) const {
    Slots slots = inputs(callable, args, kwargs);
    GuardFailure failure;
    FULMEN_CHECK(prologue.run(slots, &failure), "a guard failed: ", failure.reason);
    for (const auto& [slot, result] : results) slots[slot] = result;
    return epilogue.run(slots);
  }
};

Recording record(nb::object script, const nb::dict& lookasides, nb::handle callable, const nb::tuple& args,
                 const nb::dict& kwargs) {
  ScriptedTracer tracer(std::move(script));
  interpreter::Capture capture(tracer, lookasides);
  tracer.capture = &capture;
  try {
    Recording recording{.epilogue = capture.make_epilogue(capture.run(callable, args, kwargs))};
    capture.roll_back();
    recording.prologue = capture.take_prologue();
    recording.results = std::move(tracer.results);
    recording.slot_count = capture.slot_count();
    return recording;
  } catch (const Unsupported& error) {
    capture.roll_back();
    PyErr_SetString(PyExc_NotImplementedError, cat(error.what(), " (", capture.user_line(), ")").c_str());
    throw nb::python_error();
  } catch (...) {
    capture.roll_back();
    throw;
  }
}

}  // namespace

void bind_interpreter(nb::module_& parent) {
  nb::module_ module = parent.def_submodule("_interpreter");
  nb::enum_<CallKind>(module, "CallKind")
      .value("UNKNOWN", CallKind::kUnknown)
      .value("TRACED", CallKind::kTraced)
      .value("PURE", CallKind::kPure)
      .value("QUERY", CallKind::kQuery)
      .value("DEFERRED", CallKind::kDeferred);
  nb::class_<Recording>(module, "Recording")
      .def("failure", &Recording::failure)
      .def("replay", &Recording::replay)
      .def_prop_ro("guard_count", [](const Recording& recording) { return recording.prologue.size(); })
      .def_prop_ro("prologue", [](const Recording& recording) { return recording.prologue.print(); })
      .def_prop_ro("epilogue", [](const Recording& recording) { return recording.epilogue.print(); });
  module.def("record", &record);
}

}  // namespace fulmen
