// Calls of C code: guards what it will read, wraps what it will call, and refuses what is unknown.
#include "interpreter/models/natives.h"

#include <array>

#include "base/error.h"

namespace fulmen::interpreter {
namespace {

std::unordered_map<PyObject*, Native>& table() {
  static std::unordered_map<PyObject*, Native> natives;
  return natives;
}

bool is_method_descriptor(nb::handle callable) {
  return has_type(callable, PyMethodDescr_Type) || has_type(callable, PyWrapperDescr_Type) ||
         has_type(callable, PyClassMethodDescr_Type);
}

// The class that defines a C method or a `__new__`, and the method's name.
std::pair<PyTypeObject*, std::string> owner_and_name(nb::handle callable) {
  if (is_method_descriptor(callable)) return {PyDescr_TYPE(callable.ptr()), text_of(PyDescr_NAME(callable.ptr()))};
  PyObject* self = PyCFunction_Check(callable.ptr()) ? PyCFunction_GET_SELF(callable.ptr()) : nullptr;
  if (self == nullptr || !PyType_Check(self)) return {};
  return {as_type(self), reinterpret_cast<PyCFunctionObject*>(callable.ptr())->m_ml->ml_name};
}

bool is_builtin_scalar(PyTypeObject* type) {
  return type == &PyLong_Type || type == &PyFloat_Type || type == &PyBool_Type || type == &PyComplex_Type ||
         type == &PyUnicode_Type || type == &PyBytes_Type || type == &PyRange_Type;
}

bool is_dict_view(nb::handle object) {
  return PyDictKeys_Check(object.ptr()) || PyDictValues_Check(object.ptr()) || PyDictItems_Check(object.ptr());
}

// The signature of a method that no table lists, judged by its class. Empty if there is none.
std::string_view implied_signature(Interpreter& in, nb::handle callable, Arguments& arguments) {
  const auto [owner, name] = owner_and_name(callable);
  if (arguments.size() == 0) return {};
  const nb::handle self = arguments[0];
  if (owner == nullptr) {
    // A method that a binding library has added to an immutable class, such as an enum.
    const bool is_method = is_atom(self) && !is_builtin_scalar(Py_TYPE(self.ptr())) &&
                           PyCFunction_Check(callable.ptr()) && PyCFunction_GET_SELF(callable.ptr()) != nullptr &&
                           !PyModule_Check(PyCFunction_GET_SELF(callable.ptr())) && arguments.size() == 1 &&
                           PyObject_HasAttrString(self.type().ptr(), "__members__") != 0;
    return is_method ? "d" : "";
  }
  const bool is_slot = has_type(callable, PyWrapperDescr_Type);
  if (is_builtin_scalar(owner)) return is_slot || name == "__format__" ? "-" : "-d";
  if (PyExceptionClass_Check(as_handle(owner).ptr())) {
    if (name == "__str__" || name == "__repr__" || name.starts_with("__reduce")) return "d";
    return in.ledger.has_source(self) && name != "__new__" ? "" : "-";
  }
  if (owner == generator_type()) {
    if (in.ledger.has_source(self) && name != "__iter__") throw QuietlyUnsupported();
    return "-";
  }
  if (PyType_IsSubtype(owner, &PyTuple_Type) != 0) return "d";
  if (name == "__new__" || has_type(callable, PyClassMethodDescr_Type)) return {};
  if (name == "__iter__" && owner->tp_iternext != nullptr) return "-";
  if (in.ledger.has_source(self))
    return is_singleton(self) && is_slot && (name == "__repr__" || name == "__str__") ? "d" : "";
  if (name == "__next__" || name == "__length_hint__") return "-";
  if (name == "__setstate__" && owner->tp_iternext != nullptr && is_value(arguments.positional.back())) return "-";
  if (is_dict_view(self)) return name == "__iter__" || name == "__len__" || name == "__reversed__" ? "-" : "d";
  return is_atom(self) || (is_slot && (name == "__repr__" || name == "__str__")) ? "d" : "";
}

// A C subclass of tuple, such as torch.Size, follows tuple's rules for the methods that it overrides.
nb::handle rule_holder(nb::handle callable) {
  const auto [owner, name] = owner_and_name(callable);
  if (owner == nullptr || PyType_IsSubtype(owner, &PyTuple_Type) == 0) return callable;
  const nb::handle inherited = dict_find(type_dict(&PyTuple_Type), nb::str(name.c_str()));
  return inherited && name != "__repr__" ? inherited : callable;
}

// A write through a method of `dict` leaves an OrderedDict's own record of its keys out of date.
bool bypasses_order(nb::handle method, Arguments& arguments) {
  if (PyDescr_TYPE(method.ptr()) != &PyDict_Type || arguments.size() == 0 || !PyODict_Check(arguments[0].ptr()))
    return false;
  constexpr std::array kWrites{"__setitem__", "__delitem__", "__init__", "update",
                               "setdefault",  "pop",         "popitem",  "clear"};
  return std::ranges::find(kWrites, text_of(PyDescr_NAME(method.ptr()))) != kWrites.end();
}

// The function by which the program entered the library that is running, or null.
nb::handle library_entry(const Frame* frame) {
  nb::handle entry;
  for (; frame != nullptr && frame->code->is_plumbing; frame = frame->caller) {
    if (!qualified_name(frame->function).starts_with("fulmen.")) entry = frame->function;
  }
  return entry;
}

[[noreturn]] void refuse(Interpreter& in, nb::handle callable, Arguments& arguments) {
  const auto [owner, name] = owner_and_name(callable);
  if (name == "__next__" || owner == &PyGen_Type)
    throw Unsupported("the program advances an iterator that existed before the call");
  std::string what = qualified_name(callable);
  if (owner != nullptr && arguments.size() > 0) {
    // A method goes by the class that the program sees, which may have it from a private base.
    const nb::handle self = arguments[0];
    const bool is_self_named = name == "__new__" || name == "__call__" || PyType_Check(self.ptr());
    what = cat(qualified_name(is_self_named ? self : in.visible_type(self)), ".", name);
  }
  const nb::handle entry = library_entry(in.frame());
  const std::string library = entry ? qualified_name(entry) : "";
  throw Unsupported(text_of(helpers().attr("describe_c_call")(what.c_str(), library.c_str())));
}

bool has_symbolic(const Interpreter& in, const Arguments& arguments) {
  return std::ranges::any_of(arguments.positional, [&](nb::handle value) { return in.is_symbolic(value); });
}

// A method of an atom that has a symbolic number among its arguments. Gives null once they are pinned instead.
nb::object call_on_symbolic(Interpreter& in, nb::handle method, Arguments& arguments) {
  const auto is_number = [&](nb::handle value) {
    return in.is_symbolic(value) || PyLong_Check(value.ptr()) || PyFloat_Check(value.ptr());
  };
  const bool is_of_number = PyDescr_TYPE(method.ptr()) == &PyLong_Type || PyDescr_TYPE(method.ptr()) == &PyFloat_Type;
  if (is_of_number && !arguments.has_keywords() && std::ranges::all_of(arguments.positional, is_number)) {
    return in.tracer.compute(method, tuple_of(arguments.positional));
  }
  if (has_type(method, PyWrapperDescr_Type) && arguments.size() == 2 && in.is_symbolic(arguments[0]) && is_of_number &&
      !PyUnicode_Check(arguments[1].ptr())) {
    return nb::borrow(Py_NotImplemented);  // An operator, left to the other operand.
  }
  in.pin_numbers(arguments);
  return {};
}

// An iterable that C can drain with no unguarded reads.
nb::object guarded_iterable(Interpreter& in, nb::handle iterable) {
  PyTypeObject* type = Py_TYPE(iterable.ptr());
  if (is_atom(iterable) || (PyTuple_Check(iterable.ptr()) && !is_python_class(type))) return nb::borrow(iterable);
  if (is_container(iterable) && !is_python_class(type)) {
    in.ledger.read_keys(iterable);
    return nb::borrow(in.ledger.view(iterable));
  }
  nb::object iterator = in.get_iterator(iterable);
  const bool is_native = !is_python_class(Py_TYPE(iterator.ptr())) && !in.ledger.has_source(iterator);
  // An endless iterator must not escape the instruction limit.
  const bool is_bounded = is_dict_view(iterable) || has_type(iterator, *generator_type());
  return is_native && is_bounded ? iterator : in.wrap(iterator);
}

nb::object prepare(Interpreter& in, char letter, const nb::object& value, Findings& findings) {
  const auto look = [&](const nb::object& object, Depth depth) {
    const Findings found = in.inspect(object, depth);
    findings.tensor |= found.tensor;
    findings.python |= found.python;
    return object;
  };
  switch (letter) {
    case 'l':
      in.ledger.read_length(value);
      return value;
    case 'k':
      in.ledger.read_keys(value);
      return value;
    case 's':
    case 'w':
      in.ledger.read_contents(value);
      return value;
    case 'h':
      return look(value, Depth::kHash);
    case 'd':
    case 'W':
      return look(value, Depth::kCompare);
    case 'i':
      return guarded_iterable(in, value);
    case 'H':
    case 'D':
      return look(PyAnySet_CheckExact(value.ptr()) ? value : tuple_of(in.collect(value)),
                  letter == 'H' ? Depth::kHash : Depth::kCompare);
    case 'f':
      return value.is_none() ? value : in.wrap(value);
    case 'r':
      if (!is_atom(value)) {
        if (in.is_symbolic(value)) return value;
        if (const nb::object method = in.special(value, "__float__"_id)) return in.call_method(method, value);
      }
      [[fallthrough]];
    case 'n':
      return in.to_number(value);
    default:
      return value;
  }
}

// C code reads, and writes, the drafts of existing containers.
Arguments with_drafts(const Ledger& ledger, Arguments arguments, std::string_view signature) {
  const auto is_among = [](char letter, std::string_view letters) {
    return letters.find(letter) != std::string_view::npos;
  };
  for (size_t i = 0; i < arguments.size(); ++i) {
    const char letter = signature[std::min(i, signature.size() - 1)];
    if (is_among(letter, "lkswW")) arguments[i] = nb::borrow(ledger.view(arguments[i]));
    if (is_among(letter, "hdHD")) arguments[i] = ledger.as_seen(arguments[i]);
  }
  if (arguments.has_keywords() && is_among(signature.back(), "hdHD"))
    arguments.keywords = ledger.as_seen(arguments.keywords);
  return arguments;
}

}  // namespace

nb::handle helpers() {
  static const nb::handle module = find_object("fulmen._lookasides.intrinsics", "");
  return module;
}

void load_natives() {
  // No static initializer here: imports let other threads run, which could then wait for it while holding the GIL.
  static bool loaded = false;
  declare_numpy_models();
  if (loaded) return;
  declare_signatures();
  declare_builtin_models();
  declare_container_models();
  declare_library_models();
  declare_number_models();
  loaded = true;
}

void declare(const char* module, std::string_view owner, std::string_view names, Native native) {
  const nb::handle parent = find_object(module, owner);
  while (parent && !names.empty()) {
    const std::string name(names.substr(0, names.find(' ')));
    names.remove_prefix(std::min(name.size() + 1, names.size()));
    // From a class's own namespace, so that an inherited method keeps its own rule.
    nb::object callable = PyType_Check(parent.ptr())
                              ? nb::borrow(dict_find(type_dict(as_type(parent)), nb::str(name.c_str())))
                              : nb::getattr(parent, name.c_str(), nb::handle());
    if (callable && has_type(callable, PyStaticMethod_Type)) callable = callable.attr("__func__");
    if (callable) table()[callable.release().ptr()] = native;
  }
}

const Native* find_native(nb::handle callable) {
  const auto found = table().find(callable.ptr());
  return found == table().end() ? nullptr : &found->second;
}

nb::handle argument(const Arguments& arguments, size_t position, nb::handle keyword) {
  if (position < arguments.size()) return arguments.positional[position];
  return keyword && arguments.keywords ? dict_find(arguments.keywords, keyword) : nb::handle();
}

nb::object call_general(Interpreter& in, nb::handle callable, Arguments& arguments) {
  static const nb::handle general = find_object("fulmen._lookasides", "GENERAL");
  const nb::handle stand_in = dict_find(general, rule_holder(callable));
  if (!stand_in) return {};
  in.ledger.anchor(stand_in);
  return in.call_stand_in(stand_in, callable, std::move(arguments));
}

nb::object call_with_signature(Interpreter& in, nb::handle callable, Arguments& arguments, std::string_view signature) {
  Findings findings;
  for (size_t i = 0; i < arguments.size(); ++i) {
    arguments[i] = prepare(in, signature[std::min(i, signature.size() - 1)], arguments[i], findings);
  }
  if (arguments.has_keywords()) {
    for (const nb::handle name : container_keys(arguments.keywords)) {
      char letter = std::string_view("-nrh").find(signature.back()) != std::string_view::npos ? signature.back() : 'd';
      if (name.equal("iterable"_id)) letter = 'i';
      if (name.equal("key"_id) || name.equal("func"_id) || name.equal("repl"_id))
        letter = signature.find('f') != std::string_view::npos ? 'f' : letter;
      if (name.equal("fillvalue"_id) || name.equal("initial"_id)) letter = '-';
      dict_store(arguments.keywords, name,
                 prepare(in, letter, nb::borrow(dict_find(arguments.keywords, name)), findings));
    }
  }
  if (findings.tensor || findings.python) {
    if (nb::object result = call_general(in, callable, arguments)) return result;
    if (findings.tensor)
      throw Unsupported(cat(qualified_name(callable), " is C code that would use a tensor's values"));
  }
  if (signature == "r" && has_symbolic(in, arguments)) {
    if (!arguments.has_keywords()) return in.tracer.compute(callable, tuple_of(arguments.positional));
    in.pin_numbers(arguments);
  }
  const bool writes = signature.front() == 'w' || signature.front() == 'W';
  const auto run = [&] {
    return nb::borrow(
        in.ledger.original(in.run_native(callable, with_drafts(in.ledger, arguments, signature), findings.python)));
  };
  if (!writes || arguments.size() == 0) return run();

  struct Rewrite {
    Ledger& ledger;
    nb::handle container;
    ~Rewrite() { ledger.end_rewrite(container); }  // Also after a change that failed halfway.
  };
  in.ledger.begin_rewrite(arguments[0]);
  const Rewrite rewrite{in.ledger, arguments[0]};
  return run();
}

nb::object Interpreter::run_native(nb::handle callable, const Arguments& arguments, bool watch) {
  try {
    nb::object result = watch ? run_watched(callable, arguments) : call_natively(callable, arguments);
    rethrow_if_stopped();
    return result;
  } catch (const nb::python_error&) {
    rethrow_if_stopped();
    throw;
  }
}

nb::object Interpreter::call_native(nb::handle callable, Arguments arguments) {
  if (log != nullptr) log->call_natively(callable);
  if (is_method_descriptor(callable) && has_symbolic(*this, arguments) &&
      (is_atom(arguments[0]) || is_symbolic(arguments[0]))) {
    if (nb::object result = call_on_symbolic(*this, callable, arguments)) return result;
  }
  const Native* native = find_native(callable);
  if (native == nullptr) native = find_native(rule_holder(callable));
  if (is_method_descriptor(callable) && !has_type(callable, PyClassMethodDescr_Type) &&
      (arguments.size() == 0 || PyObject_TypeCheck(arguments[0].ptr(), PyDescr_TYPE(callable.ptr())) == 0)) {
    return call_natively(callable, arguments);  // Raises TypeError.
  }
  if (is_method_descriptor(callable) && bypasses_order(callable, arguments)) {
    throw Unsupported(cat("the program changes an OrderedDict through ", qualified_name(callable)));
  }
  if (native != nullptr && native->model != nullptr) {
    if (arguments.size() >= native->min_arguments && arguments.size() <= native->max_arguments)
      return native->model(*this, callable, arguments);
    return call_with_signature(*this, callable, arguments, "d");
  }
  if (native != nullptr) return call_with_signature(*this, callable, arguments, native->signature);

  if (has_type(callable, PyWrapperDescr_Type)) {
    const nb::handle name = PyDescr_NAME(callable.ptr());
    if (name.is("__getattribute__"_id) && arguments.size() == 2 && PyUnicode_Check(arguments[1].ptr())) {
      nb::object value = find_with(callable, arguments[0], arguments[1]);
      if (!value) raise_no_attribute(arguments[0], arguments[1]);
      return value;
    }
    if (name.is("__get__"_id) && (arguments.size() == 2 || arguments.size() == 3)) {
      const nb::handle object = arguments[1].is_none() ? nb::handle() : arguments[1];
      const bool has_class = arguments.size() == 3 && !arguments[2].is_none();
      return bind_natively(callable, arguments[0], object, has_class ? arguments[2] : visible_type(arguments[1]));
    }
    const bool is_generic_store = reinterpret_cast<PyWrapperDescrObject*>(callable.ptr())->d_wrapped ==
                                  reinterpret_cast<void*>(PyObject_GenericSetAttr);
    if (is_generic_store) return call(_PyType_Lookup(&PyBaseObject_Type, name.ptr()), std::move(arguments));
    // A foreign number, such as NumPy's, leaves an operator to the tensor on its right.
    if (arguments.size() == 2 && is_atom(arguments[0]) && tracer.is_tensor(arguments[1]) &&
        !name.is("__getitem__"_id) && !name.is("__contains__"_id)) {
      return nb::borrow(Py_NotImplemented);
    }
  }
  if (has_type(callable, PyInstanceMethod_Type))
    return call(PyInstanceMethod_GET_FUNCTION(callable.ptr()), std::move(arguments));
  const std::string_view signature = implied_signature(*this, callable, arguments);
  if (!signature.empty()) return call_with_signature(*this, callable, arguments, signature);

  refuse(*this, callable, arguments);
}

}  // namespace fulmen::interpreter
