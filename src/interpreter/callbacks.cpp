// Python code that C calls: wrappers that lead back into the interpreter, and a hook that notices the rest.
#include <array>

#include "base/error.h"
#include "interpreter/interpreter.h"

namespace fulmen::interpreter {
namespace {

struct Callback {
  PyObject_HEAD PyObject* target;
};

PyObject* target_of(PyObject* self) { return reinterpret_cast<Callback*>(self)->target; }

PyObject* call_target(PyObject* self, PyObject* args, PyObject* kwargs) {
  return Interpreter::at_boundary([&](Interpreter& in) {
    return in.call(target_of(self),
                   {in.collect(args), kwargs != nullptr ? checked(PyDict_Copy(kwargs)) : nb::object()});
  });
}

PyObject* advance_target(PyObject* self) {
  return Interpreter::at_boundary([&](Interpreter& in) { return in.next(target_of(self)); });
}

void deallocate(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
  PyObject_GC_UnTrack(self);
  Py_DECREF(target_of(self));
  type->tp_free(self);
  Py_DECREF(type);
}

int traverse(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(target_of(self));
  Py_VISIT(Py_TYPE(self));
  return 0;
}

// Methods that C calls to hash, compare or show an object, and that are expected to change nothing.
bool only_observes(std::string_view name) {
  constexpr std::array kNames{"__hash__",  "__eq__",   "__ne__",  "__lt__",     "__gt__",    "__le__",
                              "__ge__",    "__repr__", "__str__", "__format__", "__index__", "__int__",
                              "__float__", "__bool__", "__len__", "__fspath__"};
  return std::ranges::find(kNames, name) != kNames.end();
}

}  // namespace

nb::handle callback_target(nb::handle callback) { return target_of(callback.ptr()); }

PyTypeObject* callback_type() {
  static std::array<PyType_Slot, 6> slots = {{
      {Py_tp_traverse, reinterpret_cast<void*>(traverse)},
      {Py_tp_dealloc, reinterpret_cast<void*>(deallocate)},
      {Py_tp_call, reinterpret_cast<void*>(call_target)},
      {Py_tp_iter, reinterpret_cast<void*>(PyObject_SelfIter)},
      {Py_tp_iternext, reinterpret_cast<void*>(advance_target)},
  }};
  static PyType_Spec spec = {
      "fulmen.Callback", sizeof(Callback), 0,
      Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_IMMUTABLETYPE | Py_TPFLAGS_DISALLOW_INSTANTIATION,
      slots.data()};
  static PyTypeObject* const type = as_type(checked(PyType_FromSpec(&spec)).release());
  return type;
}

nb::object Interpreter::wrap(nb::handle callable_or_iterator) {
  nb::object callback = checked(PyType_GenericAlloc(callback_type(), 0));
  reinterpret_cast<Callback*>(callback.ptr())->target = Py_NewRef(callable_or_iterator.ptr());
  return callback;
}

// Installs the profile hook for one native call.
struct Interpreter::Watch {
  Watch(Interpreter& in, nb::handle callable) : in(in), callable(callable), outer(std::exchange(in.watch_, this)) {
    if (previous_function != on_event) PyEval_SetProfile(on_event, nullptr);
  }
  Watch(const Watch&) = delete;
  Watch& operator=(const Watch&) = delete;
  ~Watch() {
    in.watch_ = outer;
    if (previous_function != on_event) PyEval_SetProfile(previous_function, previous_object.ptr());
  }

  static int on_event(PyObject* /*object*/, PyFrameObject* frame, int event, PyObject* /*argument*/) {
    Watch* watch = active() != nullptr ? active()->watch_ : nullptr;
    if (watch == nullptr) return 0;
    if (event == PyTrace_RETURN) --watch->depth;
    // Frames below the first were covered when it was shadowed.
    if (event != PyTrace_CALL || watch->depth++ > 0) return 0;
    PyThreadState* thread = PyThreadState_Get();
    PyThreadState_LeaveTracing(thread);
    const nb::object done = nb::steal(at_boundary([&](Interpreter& /*in*/) { return watch->shadow(frame); }));
    PyThreadState_EnterTracing(thread);
    return done ? 0 : -1;
  }

  // Interprets, for the sake of its guards, the method that C is about to run.
  nb::object shadow(PyFrameObject* frame) const {
    const nb::object code = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
    const auto* fields = reinterpret_cast<PyCodeObject*>(code.ptr());
    const auto refuse = [&](const char* why) {
      throw Unsupported(cat(qualified_name(callable), " is C code and calls ", text_of(fields->co_qualname), why));
    };
    const nb::object locals = checked(PyFrame_GetLocals(frame));
    Arguments arguments;
    for (int i = 0; i < fields->co_argcount; ++i) {
      arguments.positional.push_back(checked(PyObject_GetItem(locals.ptr(), elements(fields->co_localsplusnames)[i])));
    }
    if (arguments.size() == 0 || !only_observes(text_of(fields->co_name))) refuse("");
    const nb::object method = in.special(arguments[0], fields->co_name);
    if (!method || !PyFunction_Check(method.ptr()) || !code.is(PyFunction_GET_CODE(method.ptr()))) refuse("");
    const size_t writes = in.ledger.write_count();
    const size_t draft_reads = in.ledger.draft_reads();
    const uint64_t traced = in.traced_calls_;
    try {
      in.call(method, std::move(arguments));
    } catch (const nb::python_error&) {
      in.rethrow_if_stopped();  // Otherwise the real call raises the same error.
    }
    if (in.ledger.write_count() != writes) refuse(", which has side effects");
    if (in.ledger.draft_reads() != draft_reads) refuse(", which reads what the call has written");
    if (in.traced_calls_ != traced) refuse(", which computes with tensors");
    return nb::none();
  }

  Interpreter& in;
  nb::handle callable;
  Watch* outer;
  Py_tracefunc previous_function = PyThreadState_Get()->c_profilefunc;
  nb::object previous_object = nb::borrow(PyThreadState_Get()->c_profileobj);
  int depth = 0;
};

nb::object Interpreter::run_watched(nb::handle callable, const Arguments& arguments) {
  const Watch watch(*this, callable);
  return call_natively(callable, arguments);
}

}  // namespace fulmen::interpreter
