// Generators: suspended frames behind a C type, so that C code can iterate over them too.
#include <array>

#include "base/error.h"
#include "interpreter/direct.h"

namespace fulmen::interpreter {

struct Generator {
  Interpreter* owner;
  std::optional<Frame> frame;  // Empty once it is done.
  Arguments origin;
  nb::object handled;  // The exception whose handler it is suspended in.
  bool running = false;
  nb::handle type = as_handle(&PyGen_Type);  // As the program sees it.
  bool is_detached = false;                  // An earlier piece started it. It holds real objects, and runs for real.
};

namespace {

struct GeneratorObject {
  PyObject_HEAD Generator* state;
};

Generator& state_of(nb::handle generator) { return *reinterpret_cast<GeneratorObject*>(generator.ptr())->state; }

nb::object value_of_stop(const nb::python_error& error) {
  PyObject* value = reinterpret_cast<PyStopIterationObject*>(error.value().ptr())->value;
  return value != nullptr ? nb::borrow(value) : nb::none();
}

PyObject* run_in(PyObject* generator, const std::function<nb::object(Interpreter&)>& body) {
  if (!state_of(generator).is_detached) return Interpreter::at_boundary(body);
  try {
    return DirectInterpreter().run(body).release().ptr();
  } catch (nb::python_error& error) {
    error.restore();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

nb::object allocate(Generator* state) {
  nb::object generator = checked(PyType_GenericAlloc(generator_type(), 0));
  reinterpret_cast<GeneratorObject*>(generator.ptr())->state = state;
  return generator;
}

PyObject* advance(PyObject* self, nb::handle sent, nb::handle thrown) {
  return run_in(self, [&](Interpreter& in) {
    nb::object returned;
    nb::object yielded = in.resume(self, sent, thrown, &returned);
    if (yielded) return yielded;
    if (!returned.is_none()) raise_with_value(PyExc_StopIteration, returned);
    PyErr_SetNone(PyExc_StopIteration);
    throw nb::python_error();
  });
}

PyObject* throw_method(PyObject* self, PyObject* args) {
  PyObject* first = nullptr;
  PyObject* second = Py_None;
  PyObject* traceback = nullptr;
  if (PyArg_UnpackTuple(args, "throw", 1, 3, &first, &second, &traceback) == 0) return nullptr;
  const nb::object exception = nb::steal(run_in(self, [&](Interpreter& in) {
    if (PyExceptionInstance_Check(first)) return nb::borrow(first);
    if (!PyExceptionClass_Check(first))
      raise_error(PyExc_TypeError, "exceptions must be classes or instances deriving from BaseException");
    if (PyObject_TypeCheck(second, as_type(first))) return nb::borrow(second);
    return in.call(first, second == Py_None ? Arguments() : arguments_of(second));
  }));
  return exception ? advance(self, {}, exception) : nullptr;
}

PyObject* close_method(PyObject* self, PyObject* /*unused*/) {
  return run_in(self, [&](Interpreter& in) { return in.close(self); });
}

// A generator dropped inside `try` or `with` runs its cleanup at once, as in CPython.
void finalize(PyObject* self) {
  const Generator& state = state_of(self);
  if (!state.frame || state.frame->next == 0 || (!state.is_detached && state.owner != Interpreter::active())) return;
  const nb::error_scope pending;
  Py_XDECREF(close_method(self, nullptr));
  PyErr_Clear();
}

void deallocate(PyObject* self) {
  if (PyObject_CallFinalizerFromDealloc(self) < 0) return;
  const std::unique_ptr<Generator> state(&state_of(self));
  if (state->owner != nullptr) state->owner->generators.erase(state.get());
  PyTypeObject* type = Py_TYPE(self);
  type->tp_free(self);
  Py_DECREF(type);
}

std::unordered_set<const Code*>& code_with_refusals() {
  static auto& found = *new std::unordered_set<const Code*>;
  return found;
}

nb::object run_in_pieces(Frame& frame, nb::object& handled) {
  FrameStack stack;
  stack.frames.push_back(std::exchange(frame, {}));
  stack.frames[0].link = Link::kPush;
  nb::object value = (*piece_runner())(stack);
  if (stack.frames.empty()) return value;
  frame = std::move(stack.frames[0]);
  frame.link = Link::kNone;
  handled = std::move(stack.handled);
  return value;
}

// The `kSend` of the `yield from` that a frame is suspended in, or null.
const Instruction* delegation(const Frame& frame) {
  if (frame.next < 2) return nullptr;
  const Instruction& before_yield = frame.code->instructions[frame.next - 2];
  return before_yield.opcode == Opcode::kSend ? &before_yield : nullptr;
}

}  // namespace

Arguments generator_origin(nb::handle generator) { return state_of(generator).origin; }

void note_refusal_inside(const Code& code) { code_with_refusals().insert(&code); }

bool has_pieces(nb::handle generator) {
  const std::optional<Frame>& frame = state_of(generator).frame;
  return frame && frame->code->is_complete && code_with_refusals().contains(frame->code);
}

Arguments detached_generator(nb::handle generator) {
  const Generator& state = state_of(generator);
  FrameStack stack;
  if (state.frame) stack.frames.push_back(*state.frame);
  if (state.frame && !state.frame->code->is_complete) return {};
  if (state.handled) stack.handled = state.handled;
  const nb::object make = nb::cpp_function([layout = stack.layout(), type = state.type](nb::handle values) {
    FrameStack made(layout, elements(values));
    made.bind_code();
    std::optional<Frame> frame = made.frames.empty() ? std::nullopt : std::optional(std::move(made.frames[0]));
    return allocate(
        new Generator{.frame = std::move(frame), .handled = made.handled, .type = type, .is_detached = true});
  });
  return arguments_of(make, stack.take_values());
}

void imitate(nb::handle generator, Arguments origin, nb::handle type) {
  Generator& state = state_of(generator);
  // `reversed` hands on the program's own generator, if a `__reversed__` gives one.
  if (!state.frame || !state.frame->code->is_library || state.origin.size() == 0) return;
  state.origin = std::move(origin);
  state.type = type;
}

nb::handle imitated_type(nb::handle generator) { return state_of(generator).type; }

PyTypeObject* generator_type() {
  static std::array<PyMethodDef, 4> methods = {{
      {"send", [](PyObject* self, PyObject* value) { return advance(self, value, {}); }, METH_O, nullptr},
      {"throw", throw_method, METH_VARARGS, nullptr},
      {"close", close_method, METH_NOARGS, nullptr},
  }};
  static const iternextfunc next = [](PyObject* self) { return advance(self, Py_None, {}); };
  static std::array<PyType_Slot, 6> slots = {{
      {Py_tp_dealloc, reinterpret_cast<void*>(deallocate)},
      {Py_tp_finalize, reinterpret_cast<void*>(finalize)},
      {Py_tp_iter, reinterpret_cast<void*>(PyObject_SelfIter)},
      {Py_tp_iternext, reinterpret_cast<void*>(next)},
      {Py_tp_methods, methods.data()},
  }};
  static PyType_Spec spec = {"builtins.generator", sizeof(GeneratorObject), 0,
                             Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE | Py_TPFLAGS_DISALLOW_INSTANTIATION,
                             slots.data()};
  static PyTypeObject* const type = as_type(checked(PyType_FromSpec(&spec)).release());
  return type;
}

nb::object Interpreter::make_generator(Frame frame, Arguments arguments) {
  auto* state = new Generator{this, std::move(frame), std::move(arguments)};  // Owned by the Python object.
  generators.insert(state);
  return allocate(state);
}

void Interpreter::discard_generators() {
  // Dropping a frame can free other generators, so detach them all first.
  std::vector<std::pair<std::optional<Frame>, Arguments>> frames;
  for (Generator* state : std::exchange(generators, {})) {
    state->owner = nullptr;
    frames.emplace_back(std::exchange(state->frame, std::nullopt), std::exchange(state->origin, {}));
  }
}

nb::object Interpreter::resume(nb::handle generator, nb::handle sent, nb::handle thrown, nb::object* returned) {
  Generator& state = state_of(generator);
  if (state.is_detached && ledger.is_recording()) throw QuietlyUnsupported();
  if (returned != nullptr) *returned = nb::none();
  if (state.running) raise_error(PyExc_ValueError, "generator already executing");
  if (!state.frame) {
    if (thrown) reraise(thrown);
    return {};
  }
  Frame& frame = *state.frame;
  if (frame.next == 0 && sent && !sent.is_none())
    raise_error(PyExc_TypeError, "can't send non-None value to a just-started generator");

  struct Activation {
    Interpreter& in;
    Generator& state;
    Handling handling{std::move(state.handled), in.handling_};
    Handling* outer = std::exchange(in.handling_, &handling);
    bool continues = false;
    ~Activation() {
      state.running = false;
      state.handled = std::move(handling.exception);
      in.handling_ = outer;
      in.set_handled_exception(outer->exception);
      if (!continues) std::exchange(state.frame, std::nullopt);
    }
  } activation{*this, state};
  state.running = true;
  state.origin = {};
  set_handled_exception(activation.handling.exception);

  nb::object error = nb::borrow(thrown);
  if (const Instruction* delegating = thrown ? delegation(frame) : nullptr) {
    const nb::object receiver = frame.stack.back();
    const bool closing = PyErr_GivenExceptionMatches(thrown.ptr(), PyExc_GeneratorExit) != 0;
    try {
      if (const nb::object method = try_attribute(receiver, closing ? "close"_id : "throw"_id)) {
        nb::object yielded = call(method, closing ? Arguments() : arguments_of(thrown));
        activation.continues = !closing;
        if (!closing) return yielded;
      }
    } catch (const nb::python_error& raised) {
      rethrow_if_stopped();
      error = nb::borrow(raised.value());
      if (!closing && raised.matches(PyExc_StopIteration)) {
        if (PY_MINOR_VERSION == 11) frame.stack.pop_back();
        frame.stack.push_back(value_of_stop(raised));
        frame.next = delegating->argument;
        error.reset();
      }
    }
  } else if (!thrown && frame.next > 0) {
    frame.stack.push_back(nb::borrow(sent));
  }

  const nb::object& handled = activation.handling.exception;
  if (error && handled && !handled.is_none() && !handled.is(error))
    PyException_SetContext(error.ptr(), Py_NewRef(handled.ptr()));

  try {
    const bool is_handling = error || (handled && !handled.is_none());
    const bool can_be_compiled =
        state.is_detached && !is_handling && !frame.code->is_library && piece_runner() != nullptr;
    nb::object value = can_be_compiled ? run_in_pieces(frame, activation.handling.exception) : evaluate(frame, error);
    activation.continues = frame.has_yielded;
    if (frame.has_yielded) return value;
    if (returned != nullptr) *returned = std::move(value);
    return {};
  } catch (const nb::python_error& raised) {
    if (!raised.matches(PyExc_StopIteration)) throw;
    const nb::object replacement = nb::handle(PyExc_RuntimeError)("generator raised StopIteration");
    replacement.attr("__cause__") = raised.value();
    replacement.attr("__context__") = raised.value();
    reraise(replacement);
  }
}

nb::object Interpreter::send(nb::handle receiver, nb::handle value, nb::object* returned) {
  if (has_type(receiver, *generator_type())) return resume(receiver, value, {}, returned);
  *returned = nb::none();
  if (value.is_none() && !is_python_class(Py_TYPE(receiver.ptr()))) return next(receiver);
  try {
    return value.is_none() ? call(get_attribute(receiver, "__next__"_id), {})
                           : call(get_attribute(receiver, "send"_id), arguments_of(value));
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_StopIteration)) throw;
    *returned = value_of_stop(error);
    return {};
  }
}

nb::object Interpreter::close(nb::handle generator) {
  try {
    nb::object returned;
    if (!resume(generator, {}, nb::handle(PyExc_GeneratorExit)(), &returned))
      return PY_MINOR_VERSION >= 13 ? returned : nb::none();
  } catch (const nb::python_error& error) {
    if (error.matches(PyExc_GeneratorExit)) return nb::none();
    throw;
  }
  raise_error(PyExc_RuntimeError, "generator ignored GeneratorExit");
}

}  // namespace fulmen::interpreter
