// Models of the built-in functions, and of the methods of `object` and `type`.
#include "base/error.h"
#include "interpreter/models/natives.h"

namespace fulmen::interpreter {
namespace {

nb::object attribute_name(nb::handle name) {
  if (!PyUnicode_Check(name.ptr())) {
    raise_error(PyExc_TypeError, cat("attribute name must be string, not '", Py_TYPE(name.ptr())->tp_name, "'"));
  }
  PyObject* interned = checked(PyUnicode_FromObject(name.ptr())).release().ptr();
  PyUnicode_InternInPlace(&interned);
  return nb::steal(interned);
}

nb::object getattr(Interpreter& in, nb::handle /*callable*/, Arguments& a) {
  if (a.size() == 2) return in.get_attribute(a[0], attribute_name(a[1]));
  const nb::object value = in.try_attribute(a[0], attribute_name(a[1]));
  return value ? value : a[2];
}

nb::object setattr(Interpreter& in, nb::handle /*callable*/, Arguments& a) {
  in.set_attribute(a[0], attribute_name(a[1]), argument(a, 2));
  return nb::none();
}

nb::object generic_setattr(Interpreter& in, nb::handle /*callable*/, Arguments& a) {
  in.set_generic_attribute(a[0], attribute_name(a[1]), argument(a, 2));
  return nb::none();
}

nb::object assign_field(Interpreter& in, nb::handle /*callable*/, Arguments& a) {
  in.set_with_descriptor(a[0], a[1], argument(a, 2));
  return nb::none();
}

nb::object next(Interpreter& in, nb::handle /*callable*/, Arguments& a) {
  if (a.size() == 1 && (has_type(a[0], *generator_type()) || is_python_class(Py_TYPE(a[0].ptr())))) {
    if (const nb::object method = in.special(a[0], "__next__"_id)) return in.call_method(method, a[0]);
  }
  if (nb::object item = in.next(a[0])) return item;
  if (a.size() == 2) return a[1];
  PyErr_SetNone(PyExc_StopIteration);
  throw nb::python_error();
}

nb::object address(Interpreter& in, nb::handle callable, Arguments& a) {
  if (in.tracer.array_type(a[0]) != nullptr) throw Unsupported("the program takes the id() of what NumPy computed");
  nb::object number = call_natively(callable, a);
  if (!is_singleton(a[0]) || in.ledger.is_new_class(a[0])) in.ledger.note_address(a[0], number);
  return number;
}

nb::object hash(Interpreter& in, nb::handle callable, Arguments& a) {
  const nb::object method = in.special(a[0], "__hash__"_id);
  if (method.is_none()) return call_natively(callable, a);
  const nb::object result = in.tracer.pinned(in.call_method(method, a[0]));
  if (!PyLong_Check(result.ptr())) raise_error(PyExc_TypeError, "__hash__ method should return an integer");
  int overflow = 0;
  const bool is_usable = PyLong_AsLongLongAndOverflow(result.ptr(), &overflow) != -1;
  return is_usable ? checked(PyNumber_Index(result.ptr())) : call_natively(callable, arguments_of(result));
}

// `int(x)`, `float(x)`, `str(x)` and their subclasses' `__new__`: converts in the interpreter, then constructs.
nb::object construct_scalar(Interpreter& in, nb::handle callable, Arguments& a) {
  const bool is_class = PyType_Check(callable.ptr());
  const PyTypeObject* type = as_type(is_class ? callable : PyCFunction_GET_SELF(callable.ptr()));
  const size_t first = is_class ? 0 : 1;
  if (a.size() == first + 1 && !a.has_keywords() && !is_atom(a[first])) {
    nb::object& value = a[first];
    if (type == &PyUnicode_Type) {
      value = in.to_text("__str__"_id, value);
    } else if (const nb::object method = in.special(value, type == &PyLong_Type ? "__int__"_id : "__float__"_id)) {
      value = in.call_method(method, value);
    } else {
      value = in.to_number(value);
    }
    if (is_class && (type == &PyUnicode_Type || in.tracer.number_type(value) == type)) return value;
  }
  return call_with_signature(in, callable, a, is_class ? "d" : "-d");
}

// A function such as `abs` that only calls a special method of its first argument.
template <Literal kMethod>
nb::object forward(Interpreter& in, nb::handle callable, Arguments& a) {
  const nb::object method = is_atom(a[0]) ? nb::object() : in.special(a[0], operator""_id<kMethod>());
  if (!method) return call_with_signature(in, callable, a, "r");
  const nb::object self = a[0];
  a.positional.erase(a.positional.begin());
  return in.call_method(method, self, std::move(a));
}

nb::object make_super(Interpreter& in, nb::handle callable, Arguments& a) {
  if (a.size() > 0) return call_natively(callable, a);
  Frame* frame = in.frame();
  const auto* code = frame != nullptr ? reinterpret_cast<PyCodeObject*>(frame->code_object.ptr()) : nullptr;
  if (code == nullptr || code->co_argcount == 0 || !frame->locals[0])
    raise_error(PyExc_RuntimeError, "super(): no arguments");
  const auto names = elements(frame->code->local_names);
  const auto found = std::find(names.end() - code->co_nfreevars, names.end(), "__class__"_id.ptr());
  if (found == names.end()) raise_error(PyExc_RuntimeError, "super(): __class__ cell not found");
  const nb::object& first = in.settled(frame->locals[0]);
  const nb::object self = PyCell_Check(first.ptr()) ? in.read_cell(first) : first;
  const nb::object type = in.read_cell(in.settled(frame->locals[found - names.begin()]));
  if (!type || !self) raise_error(PyExc_RuntimeError, "super(): empty __class__ cell");
  return call_natively(callable, arguments_of(type, self));
}

nb::object locals(Interpreter& in, nb::handle /*callable*/, Arguments& /*a*/) {
  Frame* frame = in.frame();
  if (frame == nullptr) throw Unsupported("locals() is the compiled function");
  if (frame->names) return frame->names;
  nb::dict variables;
  const nb::object cells = frame->code_object.attr("co_cellvars") + frame->code_object.attr("co_freevars");
  for (size_t i = 0; i < frame->locals.size(); ++i) {
    const nb::handle name = elements(frame->code->local_names)[i];
    const nb::object& local = in.settled(frame->locals[i]);
    const bool in_cell = local && PyCell_Check(local.ptr()) && PySequence_Contains(cells.ptr(), name.ptr()) == 1;
    if (const nb::object value = in_cell ? in.read_cell(local) : local) dict_store(variables, name, value);
  }
  return variables;
}

nb::object instance_check(Interpreter& in, nb::handle /*callable*/, Arguments& a) {
  in.ledger.read_bases(in.visible_type(a[1]));
  if (PyType_IsSubtype(as_type(in.visible_type(a[1])), as_type(a[0])) != 0) return boolean(true);
  if (!is_python_class(Py_TYPE(a[1].ptr())) && !PyWeakref_CheckProxy(a[1].ptr())) return boolean(false);
  const nb::object claimed = in.try_attribute(a[1], "__class__"_id);
  return boolean(claimed && PyType_Check(claimed.ptr()) && PyType_IsSubtype(as_type(claimed), as_type(a[0])) != 0);
}

// `type.__new__` calls hooks that may be Python, so they are held back and then interpreted.
nb::object new_class(Interpreter& in, nb::handle callable, Arguments& a) {
  if (!PyTuple_Check(a[2].ptr()) || !PyDict_Check(a[3].ptr())) return call_natively(callable, a);
  in.ledger.read_contents(a[3]);
  const nb::object names = checked(PyDict_Copy(in.ledger.view(a[3]).ptr()));
  if (!dict_find(names, "__module__"_id) && in.frame() != nullptr) {
    if (const nb::object module = in.ledger.dict_item(in.frame()->globals, "__name__"_id))
      dict_store(names, "__module__"_id, module);
  }
  std::vector<std::pair<nb::object, nb::object>> held;
  for (const auto [name, value] : nb::borrow<nb::dict>(names)) {
    if (name.equal("__slots__"_id)) in.inspect(value, Depth::kCompare);
    if (in.special(value, "__set_name__"_id)) held.emplace_back(nb::borrow(name), nb::borrow(value));
  }
  for (const auto& [name, value] : held) dict_store(names, name, Py_Ellipsis);
  for (PyObject* base : elements(a[2])) {
    if (!PyType_Check(base) || is_singleton(in.ledger.type_attribute(as_type(base), "__init_subclass__"_id))) continue;
    throw Unsupported(
        cat("a class defined during the call derives from ", qualified_name(base), ", which has __init_subclass__"));
  }
  nb::object type = in.run_native(callable, {{a[0], a[1], a[2], names}, a.keywords}, true);
  in.ledger.note_new_class(type);
  for (const auto& [name, value] : held) dict_store(type_dict(as_type(type)), name, value);
  PyType_Modified(as_type(type));
  for (const auto& [name, value] : held)
    in.call_method(in.special(value, "__set_name__"_id), value, arguments_of(type, name));
  return type;
}

nb::object not_equal(Interpreter& in, nb::handle /*callable*/, Arguments& a) {
  const nb::object equal = in.call_method(in.special(a[0], "__eq__"_id), a[0], arguments_of(a[1]));
  return equal.is(Py_NotImplemented) ? equal : boolean(!in.truth(equal));
}

// The default text holds the object's address.
nb::object default_repr(Interpreter& in, nb::handle callable, Arguments& a) {
  in.ledger.pin(a[0]);
  return call_natively(callable, a);
}

nb::object print(Interpreter& in, nb::handle callable, Arguments& a) {
  static const nb::handle system = find_object("sys", "__dict__");
  nb::handle file = argument(a, kAnyCount, "file"_id);
  if ((!file || file.is_none()) && in.ledger.has_stored(system, "stdout"_id))
    file = dict_find(in.ledger.view(system), "stdout"_id);
  if (file && !file.is_none() && !in.ledger.has_source(file)) {
    throw Unsupported("print writes to a file object made during the call");
  }
  return in.defer(callable, std::move(a));
}

}  // namespace

// clang-format off
void declare_builtin_models() {
  using In = Interpreter;
  using A = Arguments;
  using H = nb::handle;
  const auto function = [](const char* names, size_t min, size_t max, Model model) {
    declare("builtins", "", names, {{}, model, min, max});
  };
  const auto method = [](const char* owner, const char* names, size_t min, size_t max, Model model) {
    declare("builtins", owner, names, {{}, model, min, max});
  };

  function("getattr", 2, 3, getattr);
  function("hasattr", 2, 2, [](In& in, H, A& a) { return boolean(in.try_attribute(a[0], attribute_name(a[1])).is_valid()); });
  function("setattr", 3, 3, setattr);
  function("delattr", 2, 2, setattr);
  function("isinstance", 2, 2, [](In& in, H, A& a) { return boolean(in.is_instance(a[0], a[1])); });
  function("issubclass", 2, 2, [](In& in, H, A& a) { return boolean(in.is_subclass(a[0], a[1])); });
  function("callable", 1, 1, [](In& in, H, A& a) { return boolean(in.special(a[0], "__call__"_id).is_valid()); });
  function("len", 1, 1, [](In& in, H, A& a) { return in.length(a[0]); });
  function("bool", 1, 1, [](In& in, H, A& a) { return boolean(in.truth(a[0])); });
  function("repr", 1, 1, [](In& in, H, A& a) { return in.to_text("__repr__"_id, a[0]); });
  function("format", 1, 2, [](In& in, H, A& a) { return in.format(a[0], a.size() == 2 ? a[1] : ""_id); });
  function("iter", 1, 2, [](In& in, H, A& a) {
    return a.size() == 1 ? in.get_iterator(a[0]) : in.call_helper("iterate_until", std::move(a));
  });
  function("next", 1, 2, next);
  declare("operator", "", "index", {{}, [](In& in, H f, A& a) {
    const nb::object method = is_atom(a[0]) || PyLong_Check(a[0].ptr()) ? nb::object() : in.special(a[0], "__index__"_id);
    if (method) a[0] = in.call_method(method, a[0]);
    return in.tracer.number_type(a[0]) == &PyLong_Type ? a[0] : call_natively(f, a);
  }, 1, 1});
  function("id", 1, 1, address);
  function("hash", 1, 1, hash);
  function("int float str", 0, kAnyCount, construct_scalar);
  function("abs", 1, 1, forward<"__abs__">);
  function("round", 1, 2, forward<"__round__">);
  function("super", 0, 2, make_super);
  function("locals", 0, 0, locals);
  function("vars", 0, 1, [](In& in, H f, A& a) {
    if (a.size() == 0) return locals(in, f, a);
    if (nb::object dict = in.try_attribute(a[0], "__dict__"_id)) return dict;
    raise_error(PyExc_TypeError, "vars() argument must have __dict__ attribute");
  });
  function("dir", 0, 1, [](In& in, H f, A& a) {
    if (a.size() == 1) return in.call_helper("attribute_names", std::move(a));
    return find_object("builtins", "sorted")(locals(in, f, a));
  });
  function("exec", 1, 1, [](In&, H, A&) -> nb::object { throw WhollyUnsupported("the program runs `exec` on its own variables"); });
  function("globals", 0, 0, [](In& in, H, A&) {
    if (in.frame() == nullptr) throw Unsupported("globals() is the compiled function");
    return in.frame()->globals;
  });
  declare("builtins", "", "print", {{}, print, 0, kAnyCount, true});
  function("type", 0, kAnyCount, [](In& in, H f, A& a) {
    return a.size() == 1 ? nb::borrow(in.visible_type(a[0])) : in.instantiate(f, std::move(a));
  });
  declare("math", "", "floor", {{}, forward<"__floor__">, 1, 1});
  declare("math", "", "ceil", {{}, forward<"__ceil__">, 1, 1});
  declare("math", "", "trunc", {{}, forward<"__trunc__">, 1, 1});
  declare("fulmen._lookasides.intrinsics", "", "run_class_body", {{}, [](In& in, H, A& a) { return in.call_function(a[0], {}, a[1]); }, 2, 2});

  for (const char* owner : {"int", "float", "str"}) method(owner, "__new__", 1, kAnyCount, construct_scalar);
  for (const char* owner : {"object", "type"}) {
    method(owner, "__setattr__", 3, 3, generic_setattr);
    method(owner, "__delattr__", 2, 2, generic_setattr);
  }
  declare("_thread", "_local", "__setattr__ __delattr__", {{}, generic_setattr, 2, 3});
  for (const char* owner : {"GetSetDescriptorType", "MemberDescriptorType"}) {
    declare("types", owner, "__set__ __delete__", {{}, assign_field, 2, 3});
  }

  method("object", "__eq__", 2, 2, [](In& in, H, A& a) { return nb::borrow(in.identical(a[0], a[1]) ? Py_True : Py_NotImplemented); });
  method("object", "__ne__", 2, 2, not_equal);
  method("object", "__hash__", 1, 1, address);
  method("object", "__repr__", 1, 1, default_repr);
  declare("types", "FunctionType", "__repr__", {{}, default_repr, 1, 1});
  declare("types", "ModuleType", "__repr__", {{}, default_repr, 1, 1});
  method("object", "__str__", 1, 1, [](In& in, H, A& a) { return in.to_text("__repr__"_id, a[0]); });
  method("object", "__format__", 2, 2, [](In& in, H f, A& a) {
    return in.truth(a[1]) ? call_natively(f, a) : in.to_text("__str__"_id, a[0]);
  });

  method("type", "__call__", 1, kAnyCount, [](In& in, H, A& a) {
    const nb::object type = a[0];
    a.positional.erase(a.positional.begin());
    return find_native(type) != nullptr ? in.call(type, std::move(a)) : in.instantiate(type, std::move(a));
  });
  method("type", "__new__", 4, 4, new_class);
  method("type", "__instancecheck__", 2, 2, instance_check);
  method("type", "__subclasscheck__", 2, 2, [](In& in, H f, A& a) {
    if (PyType_Check(a[1].ptr())) in.ledger.read_bases(a[1]);
    return call_natively(f, a);
  });
  declare("types", "FunctionType", "__call__", {{}, [](In& in, H, A& a) {
    const nb::object target = a[0];
    a.positional.erase(a.positional.begin());
    return in.call(target, std::move(a));
  }, 1, kAnyCount});
  for (const char* owner : {"MethodType", "BuiltinFunctionType", "MethodDescriptorType", "WrapperDescriptorType", "MethodWrapperType"}) {
    declare("types", owner, "__call__", *find_native(find_object("types", "FunctionType.__dict__")["__call__"]));
  }
}
// clang-format on

}  // namespace fulmen::interpreter
