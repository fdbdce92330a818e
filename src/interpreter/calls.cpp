// Calls: who handles a callable, how arguments meet parameters, and how a class makes an instance.
#include "base/error.h"
#include "interpreter/interpreter.h"
#include "interpreter/models/natives.h"

namespace fulmen::interpreter {
namespace {

Arguments with_self(nb::handle self, Arguments arguments) {
  arguments.positional.insert(arguments.positional.begin(), nb::borrow(self));
  return arguments;
}

// The descriptor in a class or its bases that wraps the same C function.
nb::handle find_descriptor(PyTypeObject* type, PyTypeObject& kind, const PyMethodDef* method) {
  const nb::str name(method->ml_name);
  for (PyObject* base : elements(type->tp_mro)) {
    const nb::handle found = dict_find(type_dict(as_type(base)), name);
    if (found && has_type(found, kind) && reinterpret_cast<PyMethodDescrObject*>(found.ptr())->d_method == method)
      return found;
  }
  return {};
}

// Other stand-ins ask the tracer, or do something else than the original, and so cannot go on for real.
bool is_resumable(nb::handle stand_in) {
  if (!PyFunction_Check(stand_in.ptr())) return false;
  return text_of(nb::str(nb::getattr(stand_in, "__module__"_id))).starts_with("fulmen._lookasides") ||
         nb::hasattr(stand_in, "is_resumable");
}

// For C code that takes tensors and arrays as sizes or indices.
nb::object with_indices_read(Interpreter& in, nb::handle value) {
  if (!in.inspect(value, Depth::kArgument).tensor) return nb::borrow(value);
  if (PySlice_Check(value.ptr()) || in.tracer.is_tensor(value)) return in.to_number(value);
  if (in.tracer.array_type(value) != nullptr && !in.special(value, "__len__"_id)) return in.to_number(value);
  std::vector<nb::object> items = in.collect(value);
  for (nb::object& item : items) item = with_indices_read(in, item);
  return tuple_of(items);
}

int parameter_index(const PyCodeObject* code, nb::handle name) {
  const auto names = elements(code->co_localsplusnames);
  const int end = code->co_argcount + code->co_kwonlyargcount;
  for (int i = code->co_posonlyargcount; i < end; ++i) {
    if (name.is(names[i])) return i;
  }
  for (int i = code->co_posonlyargcount; i < end; ++i) {
    if (PyUnicode_Compare(name.ptr(), names[i]) == 0) return i;
  }
  return -1;
}

}  // namespace

nb::object unbind(nb::handle callable, Arguments& arguments) {
  nb::handle descriptor;
  nb::object self;
  if (is_method_wrapper(callable)) {
    self = callable.attr("__self__");
    descriptor =
        dict_find(type_dict(as_type(nb::object(callable.attr("__objclass__")))), nb::object(callable.attr("__name__")));
  } else if (PyCFunction_Check(callable.ptr()) && PyCFunction_GET_SELF(callable.ptr()) != nullptr) {
    self = nb::borrow(PyCFunction_GET_SELF(callable.ptr()));
    const PyMethodDef* method = reinterpret_cast<PyCFunctionObject*>(callable.ptr())->m_ml;
    if ((method->ml_flags & METH_CLASS) != 0 && PyType_Check(self.ptr())) {
      descriptor = find_descriptor(as_type(self), PyClassMethodDescr_Type, method);
    } else if (!PyModule_CheckExact(self.ptr()) || method->ml_name[0] == '_') {
      descriptor = find_descriptor(Py_TYPE(self.ptr()), PyMethodDescr_Type, method);
    }
  }
  if (!descriptor) return nb::borrow(callable);
  arguments.positional.insert(arguments.positional.begin(), std::move(self));
  return nb::borrow(descriptor);
}

nb::object Interpreter::call(nb::handle bound, Arguments arguments) {
  if (PyMethod_Check(bound.ptr())) {
    return call(PyMethod_GET_FUNCTION(bound.ptr()), with_self(PyMethod_GET_SELF(bound.ptr()), std::move(arguments)));
  }
  check_stack();
  const nb::object callable = unbind(bound, arguments);
  // A stand-in that calls the original gets the original.
  const auto lookaside = lookasides_.find(callable.ptr());
  auto is_running = [&](nb::handle stand_in) {
    return frame_ != nullptr &&
           frame_->function.is(PyMethod_Check(stand_in.ptr()) ? PyMethod_GET_FUNCTION(stand_in.ptr()) : stand_in);
  };
  if (lookaside != lookasides_.end() && !is_running(lookaside->second.second)) {
    ledger.pin(callable);
    ledger.anchor(lookaside->second.second);
    if (PyObject* stand_in = lookaside->second.second.ptr(); PyMethod_Check(stand_in))
      ledger.anchor(PyMethod_GET_SELF(stand_in));
    if (log != nullptr) log->divert(callable, lookaside->second.second);
    if (!is_resumable(lookaside->second.second)) arguments.link = Link::kNone;
    return call_stand_in(lookaside->second.second, callable, std::move(arguments));
  }
  if (const CallKind kind = tracer.classify(callable); kind != CallKind::kUnknown) {
    return call_for_tracer(kind, callable, std::move(arguments));
  }
  const bool is_c_method = has_type(callable, PyWrapperDescr_Type) || has_type(callable, PyMethodDescr_Type);
  if (is_c_method && arguments.size() > 0 && tracer.array_type(arguments[0]) != nullptr) {
    return call_for_tracer(CallKind::kTraced, callable, std::move(arguments));
  }
  if (find_native(callable) != nullptr) {
    ledger.pin(callable);
    return call_native(callable, std::move(arguments));
  }
  if (PyFunction_Check(callable.ptr())) return call_function(callable, std::move(arguments));
  if (is_singleton(callable) && !PyType_Check(callable.ptr())) return call_native(callable, std::move(arguments));
  const nb::object method = special(callable, "__call__"_id);
  if (!method) raise_error(PyExc_TypeError, cat("'", class_of(callable)->tp_name, "' object is not callable"));
  if (PyCFunction_Check(callable.ptr())) return call_native(callable, std::move(arguments));
  return call_method(method, callable, std::move(arguments));
}

nb::object Interpreter::call_for_tracer(CallKind kind, nb::handle callable, Arguments arguments) {
  if (kind == CallKind::kWrapper) {
    function_field(callable, "__code__"_id);
    return call(get_attribute(callable, "__wrapped__"_id), std::move(arguments));
  }
  ledger.pin(callable);
  if (log != nullptr) log->call_natively(callable);
  if (kind == CallKind::kDeferred) return defer(callable, std::move(arguments));
  if (kind == CallKind::kArray) {
    if (nb::object result = call_without_arrays(*this, callable, arguments)) return result;
    kind = CallKind::kTraced;
  }
  if (!arguments.has_keywords()) arguments.keywords.reset();
  const bool has_tensor = inspect(tuple_of(arguments.positional), Depth::kArgument).tensor;
  if (arguments.keywords) inspect(arguments.keywords, Depth::kArgument);
  if (has_tensor && kind == CallKind::kPureOnSizes) {
    for (nb::object& value : arguments.positional) value = with_indices_read(*this, value);
  }
  if (kind == CallKind::kQuery || kind == CallKind::kPure) pin_numbers(arguments);
  if (kind == CallKind::kQuery) return ledger.query(callable, arguments);
  for (nb::object& value : arguments.positional) value = ledger.as_seen(value);
  if (arguments.keywords) arguments.keywords = ledger.as_seen(arguments.keywords);
  if (kind != CallKind::kTraced) return call_natively(callable, arguments);
  ++traced_calls_;
  nb::object result = tracer.call(callable, tuple_of(arguments.positional), arguments.keywords);
  if (!PyLong_Check(result.ptr()) && !is_symbolic(result)) ledger.note_tensor_operation();
  return result;
}

bool Interpreter::leaves_fstrings_lazy(nb::handle callable) {
  const nb::handle function = PyMethod_Check(callable.ptr()) ? PyMethod_GET_FUNCTION(callable.ptr()) : callable;
  if (lookasides_.contains(function.ptr())) return false;
  if (const Native* native = find_native(function)) return native->only_shows;
  if (!PyFunction_Check(function.ptr()) || tracer.classify(function) != CallKind::kUnknown) return false;
  const auto* code = reinterpret_cast<PyCodeObject*>(PyFunction_GET_CODE(function.ptr()));
  return (code->co_flags & (CO_VARARGS | CO_VARKEYWORDS | CO_GENERATOR)) == 0;
}

void Interpreter::pin_numbers(Arguments& arguments) {
  const auto pinned = [&](nb::handle value) {
    return tracer.number_type(value) != nullptr || PyTuple_Check(value.ptr()) ? tracer.pinned(value)
                                                                              : nb::borrow(value);
  };
  for (nb::object& value : arguments.positional) value = pinned(value);
  if (!arguments.has_keywords()) return;
  for (const nb::handle name : container_keys(arguments.keywords))
    dict_store(arguments.keywords, name, pinned(dict_find(arguments.keywords, name)));
}

nb::object Interpreter::call_method(nb::handle method, nb::handle self, Arguments arguments) {
  if (PyType_HasFeature(Py_TYPE(method.ptr()), Py_TPFLAGS_METHOD_DESCRIPTOR) != 0) {
    return call(method, with_self(self, std::move(arguments)));
  }
  return call(bind(method, self, as_handle(class_of(self))), std::move(arguments));
}

nb::object Interpreter::call_stand_in(nb::handle stand_in, nb::handle callable, Arguments arguments) {
  const bool is_class = PyType_Check(callable.ptr()) && !is_python_class(as_type(callable));
  const bool makes_instance = is_class || has_type(callable, PyClassMethodDescr_Type);
  Arguments origin = makes_instance ? with_self(callable, arguments) : Arguments();
  try {
    nb::object result = call(stand_in, std::move(arguments));
    if (makes_instance && has_type(result, *generator_type())) {
      const nb::object type = origin[is_class ? 0 : 1];
      imitate(result, std::move(origin), type);
    }
    return result;
  } catch (const nb::python_error& error) {
    if (error.matches(PyExc_TypeError) && is_singleton(callable)) ledger.note_reworded(error.value());
    throw;
  }
}

nb::object Interpreter::call_helper(const char* name, Arguments arguments) {
  const nb::object helper = helpers().attr(name);
  ledger.anchor(helper);
  return call_function(helper, std::move(arguments));
}

nb::object Interpreter::function_field(nb::handle function, nb::handle name) {
  return ledger.field(function, _PyType_Lookup(&PyFunction_Type, name.ptr()));
}

nb::object Interpreter::read_cell(nb::handle cell) {
  try {
    if (ledger.has_source(cell)) return ledger.field(cell, _PyType_Lookup(&PyCell_Type, "cell_contents"_id.ptr()));
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_ValueError)) throw;
    return {};
  }
  return nb::borrow(PyCell_GET(cell.ptr()));
}

void Interpreter::write_cell(nb::handle cell, nb::handle value) {
  ledger.store_field(cell, _PyType_Lookup(&PyCell_Type, "cell_contents"_id.ptr()), value);
}

void Interpreter::bind_arguments(Frame& frame, const Arguments& arguments) {
  const auto* code = reinterpret_cast<PyCodeObject*>(frame.code_object.ptr());
  const auto mismatch = [&] {
    function_field(frame.function, "__defaults__"_id);
    call_natively(frame.function, arguments);  // CPython words the error, before any of the body runs.
    FULMEN_FAIL("CPython accepted arguments that the interpreter rejected");
  };
  const size_t positional_count = code->co_argcount;
  const size_t named_count = positional_count + code->co_kwonlyargcount;
  const size_t given = std::min(arguments.size(), positional_count);
  std::copy_n(arguments.positional.begin(), given, frame.locals.begin());
  size_t next = named_count;
  if ((code->co_flags & CO_VARARGS) != 0) {
    frame.locals[next++] = tuple_of(std::span(arguments.positional).subspan(given));
  } else if (given < arguments.size()) {
    mismatch();
  }
  const nb::object extra = (code->co_flags & CO_VARKEYWORDS) != 0 ? frame.locals[next] = nb::dict() : nb::object();
  if (arguments.keywords) {
    for (const auto [name, value] : nb::borrow<nb::dict>(arguments.keywords)) {
      if (!PyUnicode_Check(name.ptr())) mismatch();
      const int index = parameter_index(code, name);
      if (index < 0 ? !extra : frame.locals[index].is_valid()) mismatch();
      if (index < 0) {
        dict_store(extra, name, value);
      } else {
        frame.locals[index] = nb::borrow(value);
      }
    }
  }
  for (size_t i = given; i < named_count; ++i) {
    if (frame.locals[i]) continue;
    const nb::object defaults =
        function_field(frame.function, i < positional_count ? "__defaults__"_id : "__kwdefaults__"_id);
    if (defaults.is_none()) mismatch();
    if (i >= positional_count) {
      frame.locals[i] = ledger.dict_item(defaults, elements(code->co_localsplusnames)[i]);
    } else if (positional_count - i <= elements(defaults).size()) {
      frame.locals[i] = nb::borrow(elements(defaults)[elements(defaults).size() - (positional_count - i)]);
    }
    if (!frame.locals[i]) mismatch();
  }
}

nb::object Interpreter::call_function(nb::handle function, Arguments arguments, nb::handle names) {
  Frame frame{.function = nb::borrow(function),
              .code_object = function_field(function, "__code__"_id),
              .globals = function_field(function, "__globals__"_id),
              .names = nb::borrow(names)};
  const auto* code = reinterpret_cast<PyCodeObject*>(frame.code_object.ptr());
  if ((code->co_flags & (CO_COROUTINE | CO_ASYNC_GENERATOR)) != 0) {
    throw Unsupported(cat(qualified_name(function), " is an async function"));
  }
  frame.code = &decode(frame.code_object, frame.globals);
  frame.locals.resize(elements(frame.code->local_names).size());
  frame.stack.reserve(code->co_stacksize + 2);
  bind_arguments(frame, arguments);

  if (code->co_nfreevars > 0) {
    const nb::object closure = function_field(function, "__closure__"_id);
    std::ranges::transform(elements(closure), frame.locals.end() - code->co_nfreevars,
                           [](PyObject* cell) { return nb::borrow(cell); });
  }
  if ((code->co_flags & CO_GENERATOR) != 0)
    return make_generator(std::move(frame), with_self(function, std::move(arguments)));
  frame.link = arguments.link;
  if (frame.link == Link::kInitializer) frame.instance = arguments[0];
  arguments = {};
  return evaluate(frame);
}

nb::object Interpreter::instantiate(nb::handle type, Arguments arguments) {
  if (as_type(type)->tp_new == nullptr) return call_natively(type, {});  // Raises TypeError.
  if (is_python_class(as_type(type)) && ledger.type_attribute(as_type(type), "__del__"_id)) {
    const nb::handle finalizer = _PyType_Lookup(as_type(type), "__del__"_id.ptr());
    if (PyFunction_Check(finalizer.ptr()))
      throw Unsupported(cat("the program creates a ", qualified_name(type), ", which has a __del__ method"));
  }
  const auto copy = [&] {
    return Arguments{arguments.positional,
                     arguments.keywords ? checked(PyDict_Copy(arguments.keywords.ptr())) : nb::object()};
  };
  nb::object instance =
      call(bind(ledger.type_attribute(as_type(type), "__new__"_id), {}, type), with_self(type, copy()));
  if (PyType_IsSubtype(class_of(instance), as_type(type)) == 0) return instance;
  const nb::object initializer = special(instance, "__init__"_id);
  if (initializer.is(_PyType_Lookup(&PyBaseObject_Type, "__init__"_id.ptr()))) return instance;
  arguments.link =
      arguments.link == Link::kPush && PyFunction_Check(initializer.ptr()) ? Link::kInitializer : Link::kNone;
  check_initializer_result(call_method(initializer, instance, std::move(arguments)));
  return instance;
}

void Interpreter::check_initializer_result(nb::handle result) {
  if (!result.is_none())
    raise_error(PyExc_TypeError, cat("__init__() should return None, not '", class_of(result)->tp_name, "'"));
}

}  // namespace fulmen::interpreter
