#include "interpreter/interpreter.h"

#include <pthread.h>

#include "base/error.h"
#include "interpreter/models/natives.h"

namespace fulmen::interpreter {
namespace {

thread_local Interpreter* current = nullptr;

uintptr_t stack_limit() {
  constexpr size_t kReserve = size_t{1} << 20;  // For the tracer and for unwinding.
  void* lowest = nullptr;
  size_t size = 0;
#ifdef __APPLE__
  size = pthread_get_stacksize_np(pthread_self());
  lowest = static_cast<char*>(pthread_get_stackaddr_np(pthread_self())) - size;
#else
  pthread_attr_t attributes;
  if (pthread_getattr_np(pthread_self(), &attributes) != 0) return 0;
  pthread_attr_getstack(&attributes, &lowest, &size);
  pthread_attr_destroy(&attributes);
#endif
  return reinterpret_cast<uintptr_t>(lowest) + std::min(kReserve, size / 4);
}

// The parameter names of the function that a call of `callable` probably ends in. They only label the trace.
std::vector<std::string> argument_names(nb::handle callable) {
  constexpr int kMaxWrappers = 16;
  nb::handle function = PyMethod_Check(callable.ptr()) ? PyMethod_GET_FUNCTION(callable.ptr()) : callable;
  for (const nb::handle name : {"forward"_id, "__call__"_id}) {
    if (function && PyFunction_Check(function.ptr())) break;
    function = _PyType_Lookup(Py_TYPE(callable.ptr()), name.ptr());
  }
  if (!function || !PyFunction_Check(function.ptr())) return {};
  const int skipped = function.is(callable) ? 0 : 1;
  for (int i = 0; i < kMaxWrappers; ++i) {
    PyObject* attributes = reinterpret_cast<PyFunctionObject*>(function.ptr())->func_dict;
    const nb::handle wrapped = attributes != nullptr ? dict_find(attributes, "__wrapped__"_id) : nb::handle();
    if (!wrapped || !PyFunction_Check(wrapped.ptr())) break;
    function = wrapped;
  }
  const auto* code = reinterpret_cast<PyCodeObject*>(PyFunction_GET_CODE(function.ptr()));
  std::vector<std::string> names;
  for (int i = skipped; i < code->co_argcount; ++i)
    names.push_back(identifier(text_of(elements(code->co_localsplusnames)[i])));
  return names;
}

}  // namespace

void check_stack() {
  thread_local const uintptr_t limit = stack_limit();
  if (reinterpret_cast<uintptr_t>(__builtin_frame_address(0)) < limit) {
    throw WhollyUnsupported("calls or data are nested too deeply for this thread's stack");
  }
}

void reraise(nb::handle exception) {
  PyErr_Restore(Py_NewRef(exception.type().ptr()), Py_NewRef(exception.ptr()),
                PyException_GetTraceback(exception.ptr()));
  throw nb::python_error();
}

void raise_with_value(PyObject* type, nb::handle value) {
  PyErr_SetObject(type, nb::handle(type)(value).ptr());
  throw nb::python_error();
}

Interpreter::Interpreter(TensorTracer& tracer, nb::handle lookasides)
    : tracer(tracer), ledger(tracer, [this] { return user_line(); }) {
  ledger.may_draw_tickets = [this] { return frame() == nullptr || !frame()->code->is_optimizer; };
  load_natives();
  tracer.attach(Reentry(*this));
  if (!lookasides) return;
  for (const auto [callable, stand_in] : nb::borrow<nb::dict>(lookasides)) {
    lookasides_.emplace(callable.ptr(), std::pair(nb::borrow(callable), nb::borrow(stand_in)));
  }
}

Interpreter::~Interpreter() { discard_generators(); }

Interpreter* Interpreter::active() { return current; }

nb::object Interpreter::run(nb::handle callable, nb::handle args, nb::handle kwargs) {
  return run_to_end([&] {
    Arguments arguments = ledger.add_inputs(callable, args, kwargs, argument_names(callable));
    arguments.link = Link::kPush;
    return call(callable, std::move(arguments));
  });
}

nb::object Interpreter::run_to_end(const std::function<nb::object()>& start) {
  // The collector is paused because finalizers would run the program's code at arbitrary points.
  struct Session {
    Interpreter* outer;
    nb::object handled = nb::steal(PyErr_GetHandledException());
    bool collecting = PyGC_Disable() != 0;
    ~Session() {
      current = outer;
      PyErr_SetHandledException(handled ? handled.ptr() : Py_None);
      if (collecting) PyGC_Enable();
    }
  } const session{std::exchange(current, this)};
  set_handled_exception(nb::none());
  try {
    nb::object result = start();
    rethrow_if_stopped();
    return result;
  } catch (Suspended& suspended) {
    return std::move(suspended.values);
  } catch (const nb::python_error&) {
    rethrow_if_stopped();
    throw;
  }
}

SourceLine Interpreter::user_line(const Frame* innermost) const {
  const Frame* chosen = innermost;
  while (chosen->code->is_library && chosen->caller != nullptr) chosen = chosen->caller;
  if (chosen->code->is_library) chosen = innermost;
  return {chosen->code->file, chosen->line(), {}, profiled_block};
}

void Interpreter::count_step() {
  constexpr uint64_t kSignalInterval = 4096;
  if (++steps_ % kSignalInterval != 0) return;
  if (steps_ > kMaxInstructions && ledger.is_recording()) {
    throw WhollyUnsupported(cat("the program ran past the limit of ", kMaxInstructions, " Python instructions"));
  }
  // Let other threads run: one of them may be the main thread, which has a signal to handle.
  PyEval_RestoreThread(PyEval_SaveThread());
  Watch* const watch = std::exchange(watch_, nullptr);
  const int status = PyErr_CheckSignals();
  watch_ = watch;
  if (status < 0) {
    if (!ledger.is_recording()) throw nb::python_error();
    stopped_ = std::make_exception_ptr(nb::python_error());
    rethrow_if_stopped();
  }
}

void Interpreter::set_handled_exception(nb::object exception) {
  handling_->exception = std::move(exception);
  PyErr_SetHandledException(handled_exception().ptr());  // So that C sets `__context__` on what it raises.
}

nb::object Interpreter::handled_exception() const {
  for (const Handling* handling = handling_; handling != nullptr; handling = handling->outer) {
    if (handling->exception && !handling->exception.is_none()) return handling->exception;
  }
  return nb::none();
}

nb::object Interpreter::traceback_of(nb::handle exception) const {
  PyFrameObject* caller = PyEval_GetFrame();
  if (exception.is_none() || caller == nullptr) return nb::none();
  return as_handle(&PyTraceBack_Type)(nb::none(), nb::handle(reinterpret_cast<PyObject*>(caller)), 0, 0);
}

void Interpreter::rethrow_if_stopped() const {
  if (stopped_) std::rethrow_exception(stopped_);
}

PyObject* Interpreter::at_boundary(const std::function<nb::object(Interpreter&)>& body) {
  Interpreter* self = current;
  if (self == nullptr) {
    PyErr_SetString(PyExc_RuntimeError, "this object was made while Fulmen traced a call, which is over");
    return nullptr;
  }
  Watch* const watch = std::exchange(self->watch_, nullptr);
  PyObject* result = nullptr;
  try {
    self->rethrow_if_stopped();
    result = body(*self).release().ptr();
  } catch (nb::python_error& error) {
    if (!self->stopped_) error.restore();
  } catch (...) {
    if (!self->stopped_) self->stopped_ = std::current_exception();
  }
  self->watch_ = watch;
  if (!self->stopped_) return result;
  Py_XDECREF(result);
  PyErr_SetString(PyExc_BaseException, "Fulmen stopped tracing");
  return nullptr;
}

}  // namespace fulmen::interpreter
