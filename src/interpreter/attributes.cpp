// Attribute lookup and assignment, descriptors included.
#include "base/error.h"
#include "interpreter/interpreter.h"

namespace fulmen::interpreter {
namespace {

bool is_field(nb::handle descriptor) {
  return has_type(descriptor, PyGetSetDescr_Type) || has_type(descriptor, PyMemberDescr_Type);
}

// The C function behind a slot wrapper, or null.
void* wrapped_slot(nb::handle method) {
  return has_type(method, PyWrapperDescr_Type) ? reinterpret_cast<PyWrapperDescrObject*>(method.ptr())->d_wrapped
                                               : nullptr;
}

template <class Function>
bool wraps(nb::handle method, Function* slot) {
  return wrapped_slot(method) == reinterpret_cast<void*>(slot);
}

PyTypeObject* thread_local_type() {
  static const nb::handle type = find_object("_thread", "_local");
  return as_type(type);
}

nb::object native_get(nb::handle descriptor, nb::handle object, nb::handle type) {
  return checked(Py_TYPE(descriptor.ptr())->tp_descr_get(descriptor.ptr(), object.ptr(), type.ptr()));
}

PyMethodDef dereference_method = {"referent",
                                  [](PyObject* /*self*/, PyObject* proxy) {
                                    if (referent(proxy) != Py_None) return Py_NewRef(referent(proxy));
                                    return PyErr_Format(PyExc_ReferenceError,
                                                        "weakly-referenced object no longer exists");
                                  },
                                  METH_O, nullptr};

}  // namespace

PyTypeObject* Interpreter::class_of(nb::handle object) const {
  PyTypeObject* type = Py_TYPE(object.ptr());
  if (PyType_HasFeature(type, Py_TPFLAGS_HEAPTYPE) == 0) return type;
  if (PyTypeObject* number = tracer.number_type(object)) return number;
  if (PyTypeObject* array = tracer.array_type(object)) return array;
  return tracer.is_tensor(object) ? as_type(tracer.visible_type(object)) : type;
}

nb::handle Interpreter::visible_type(nb::handle object) const {
  return has_type(object, *generator_type()) ? imitated_type(object) : as_handle(class_of(object));
}

bool Interpreter::is_data_descriptor(nb::handle attribute) {
  PyTypeObject* type = Py_TYPE(attribute.ptr());
  if (!is_python_class(type)) return type->tp_descr_set != nullptr;
  return ledger.type_attribute(type, "__set__"_id) || ledger.type_attribute(type, "__delete__"_id);
}

nb::object Interpreter::read_field(nb::handle object, nb::handle descriptor) {
  const nb::handle name = PyDescr_NAME(descriptor.ptr());
  PyTypeObject* owner = PyDescr_TYPE(descriptor.ptr());
  if (PyObject_TypeCheck(object.ptr(), owner) == 0 && !tracer.is_tensor(object))
    return native_get(descriptor, object, {});
  if (name.is("__class__"_id) && owner == &PyBaseObject_Type) return nb::borrow(visible_type(object));
  // Interpreted frames leave no traceback. Libraries such as contextlib only pass it along.
  if (PyTraceBack_Check(object.ptr()) ||
      (name.is("__traceback__"_id) && frame_ != nullptr && !frame_->code->is_library))
    throw WhollyUnsupported("the program looks at a traceback");
  if (name.is("__dict__"_id)) {
    if (PyType_Check(object.ptr())) return checked(PyDictProxy_New(ledger.class_namespace(object).ptr()));
    if (nb::object dict = ledger.instance_dict(object)) return dict;
  }
  if (!is_python_class(owner) && tracer.is_tensor(object)) {
    if (std::optional<nb::object> value = tracer.get_attribute(object, name)) return *std::move(value);
    if (!ledger.has_source(object))
      throw Unsupported(cat("the program reads .", text_of(name), " of a tensor that it computed"));
  }
  return ledger.field(object, descriptor);
}

// The descriptor protocol. `object` is null for a lookup on the class.
nb::object Interpreter::bind(nb::handle attribute, nb::handle object, nb::handle type) {
  PyTypeObject* kind = Py_TYPE(attribute.ptr());
  if (kind == &PyFunction_Type)
    return object ? checked(PyMethod_New(attribute.ptr(), object.ptr())) : nb::borrow(attribute);
  const nb::object get = special(attribute, "__get__"_id);
  if (!get) return nb::borrow(attribute);
  if (wrapped_slot(get) == nullptr) return call(get, arguments_of(attribute, object ? object : nb::none(), type));
  return bind_natively(get, attribute, object, type);
}

// What the C method `get` of a descriptor does.
nb::object Interpreter::bind_natively(nb::handle get, nb::handle attribute, nb::handle object, nb::handle type) {
  PyTypeObject* owner = PyDescr_TYPE(get.ptr());
  const auto part = [&](nb::handle name) { return ledger.field(attribute, _PyType_Lookup(owner, name.ptr())); };
  if (is_field(attribute)) return object ? read_field(object, attribute) : nb::borrow(attribute);
  if (owner == &PyStaticMethod_Type) return part("__func__"_id);
  if (owner == &PyClassMethod_Type) {
    const nb::object function = part("__func__"_id);
    const bool chains = PY_MINOR_VERSION < 13 && Py_TYPE(function.ptr())->tp_descr_get != nullptr;
    return chains ? bind(function, type, type) : checked(PyMethod_New(function.ptr(), type.ptr()));
  }
  if (owner == &PyProperty_Type && object) {
    const nb::object getter = part("fget"_id);
    if (!getter.is_none()) return call(getter, arguments_of(object));
  }
  if (owner->tp_name == std::string_view("collections._tuplegetter") ||
      owner->tp_name == std::string_view("_collections._tuplegetter")) {
    ledger.pin(attribute);
  } else if (object && owner->tp_descr_set != nullptr && owner != &PyProperty_Type) {
    throw Unsupported(cat("an attribute is computed by a ", qualified_name(as_handle(owner)), ", which is C code"));
  }
  const auto slot = reinterpret_cast<descrgetfunc>(wrapped_slot(get));
  return checked(slot(attribute.ptr(), object.ptr(), type.ptr()));  // Only binds.
}

nb::object Interpreter::find_generic(nb::handle object, nb::handle name) {
  PyTypeObject* type = class_of(object);
  const nb::object attribute = ledger.type_attribute(type, name);
  if (!attribute && type == generator_type() && _PyType_Lookup(&PyGen_Type, name.ptr()) != nullptr) {
    throw Unsupported(cat("the program reads .", text_of(name), " of a generator"));
  }
  if (attribute && intercepts_reads(attribute)) return bind(attribute, object, as_handle(type));
  // Giving a proxy a dict would keep it alive, and every later segment would then count its tensor as needed.
  const bool is_bare = tracer.is_proxy(object) && !ledger.has_source(object) && !ledger.proxy_attributes(object);
  if (const nb::object dict = is_bare ? nb::object() : ledger.instance_dict(object)) {
    if (nb::object value = ledger.dict_item(dict, name)) return value;
  }
  return attribute ? bind(attribute, object, as_handle(type)) : nb::object();
}

nb::object Interpreter::find_in_class(nb::handle type, nb::handle name) {
  const nb::object of_metaclass = special(type, name);
  if (of_metaclass && intercepts_reads(of_metaclass)) return bind(of_metaclass, type, type.type());
  if (const nb::object attribute = ledger.type_attribute(as_type(type), name)) return bind(attribute, {}, type);
  return of_metaclass ? bind(of_metaclass, type, type.type()) : nb::object();
}

nb::object Interpreter::find_in_super(nb::handle proxy, nb::handle name) {
  const auto part = [&](nb::handle field) { return ledger.field(proxy, _PyType_Lookup(&PySuper_Type, field.ptr())); };
  const nb::object self = part("__self__"_id);
  if (self.is_none() || name.is("__class__"_id)) return find_generic(proxy, name);
  const nb::object start = tracer.is_tensor(self) ? nb::borrow(visible_type(self)) : part("__self_class__"_id);
  ledger.read_bases(start);
  const auto bases = elements(as_type(start)->tp_mro);
  auto base = std::ranges::find(bases, part("__thisclass__"_id).ptr());
  while (base != bases.end() && ++base != bases.end()) {
    const nb::object attribute = ledger.dict_item(ledger.class_namespace(*base), name);
    if (attribute) return bind(attribute, self.is(start) ? nb::object() : self, start);
  }
  return find_generic(proxy, name);
}

nb::object Interpreter::dereference(nb::handle proxy) {
  static const nb::handle function = PyCFunction_New(&dereference_method, nullptr);
  return ledger.has_source(proxy) ? ledger.query(function, arguments_of(proxy)) : function(proxy);
}

nb::object Interpreter::find_with(nb::handle getattribute, nb::handle object, nb::handle name) {
  if (wrapped_slot(getattribute) == nullptr) return call_method(getattribute, object, arguments_of(name));
  if (wraps(getattribute, PyObject_GenericGetAttr)) return find_generic(object, name);
  if (wraps(getattribute, PyType_Type.tp_getattro)) return find_in_class(object, name);
  if (wraps(getattribute, PySuper_Type.tp_getattro)) return find_in_super(object, name);
  if (wraps(getattribute, thread_local_type()->tp_getattro)) {
    return name.is("__dict__"_id) ? ledger.instance_dict(object) : find_generic(object, name);
  }
  if (wraps(getattribute, PyModule_Type.tp_getattro)) {
    if (nb::object value = find_generic(object, name)) return value;
    const nb::object fallback = ledger.dict_item(ledger.instance_dict(object), "__getattr__"_id);
    return fallback ? call(fallback, arguments_of(name)) : nb::object();
  }
  if (PyMethod_Check(object.ptr())) {
    return special(object, name) ? find_generic(object, name)
                                 : find_attribute(PyMethod_GET_FUNCTION(object.ptr()), name);
  }
  if (is_atom(object) || is_singleton(object) || PyObject_TypeCheck(object.ptr(), &Py_GenericAliasType) ||
      is_union(object)) {
    static const nb::handle getattr = find_object("builtins", "getattr");
    if (nb::object value = find_generic(object, name)) return value;
    return ledger.has_source(object) ? ledger.query(getattr, arguments_of(object, name)) : nb::getattr(object, name);
  }
  if (PyWeakref_CheckProxy(object.ptr())) {
    return find_attribute(dereference(object), name);
  }
  throw Unsupported(cat("attributes of a ", qualified_name(object.type()), " are looked up by C code"));
}

nb::object Interpreter::find_attribute(nb::handle object, nb::handle name) {
  PyTypeObject* type = class_of(object);
  if (is_symbolic(object) || tracer.array_type(object) != nullptr) {
    const nb::object attribute = ledger.type_attribute(type, name);
    if (name.is("__class__"_id)) return nb::borrow(as_handle(type));
    if (attribute && PyType_HasFeature(Py_TYPE(attribute.ptr()), Py_TPFLAGS_METHOD_DESCRIPTOR) != 0)
      return checked(PyMethod_New(attribute.ptr(), object.ptr()));
    if (!attribute) return {};
    return is_symbolic(object) ? find_attribute(tracer.pinned(object), name)
                               : tracer.get_attribute(object, name).value_or(nb::object());
  }
  const nb::object getattribute = ledger.type_attribute(type, "__getattribute__"_id);
  try {
    if (nb::object value = find_with(getattribute, object, name)) return value;
  } catch (const nb::python_error& error) {
    rethrow_if_stopped();
    if (!error.matches(PyExc_AttributeError) || !ledger.type_attribute(type, "__getattr__"_id)) throw;
  }
  // What a pure `__getattr__` keeps in the object is read from there, so that a retracing takes the same steps.
  const nb::handle lookup = _PyType_Lookup(type, "__getattr__"_id.ptr());
  if (lookup && ledger.has_source(object) && tracer.classify(lookup) == CallKind::kPure) {
    nb::object value = nb::getattr(object, name, nb::handle());
    if (value && ledger.note_cached_attribute(object, name, value)) return value;
  }
  const nb::object fallback = ledger.type_attribute(type, "__getattr__"_id);
  if (!fallback) return {};
  nb::object value = call_method(fallback, object, arguments_of(name));
  if (ledger.has_source(object)) ledger.note_cached_attribute(object, name, value);
  return value;
}

nb::object Interpreter::get_attribute(nb::handle object, nb::handle name) {
  nb::object value = find_attribute(object, name);
  if (!value) raise_no_attribute(object, name);
  return value;
}

nb::object Interpreter::try_attribute(nb::handle object, nb::handle name) {
  try {
    return find_attribute(object, name);
  } catch (const nb::python_error& error) {
    rethrow_if_stopped();
    if (!error.matches(PyExc_AttributeError)) throw;
    return {};
  }
}

void Interpreter::raise_no_attribute(nb::handle object, nb::handle name) {
  std::string owner = cat("'", class_of(object)->tp_name, "' object");
  if (PyType_Check(object.ptr())) owner = cat("type object '", as_type(object)->tp_name, "'");
  if (PyModule_Check(object.ptr())) {
    const nb::object module_name = ledger.dict_item(ledger.instance_dict(object), "__name__"_id);
    if (module_name && PyUnicode_Check(module_name.ptr())) owner = cat("module '", text_of(module_name), "'");
  }
  const nb::object error =
      nb::handle(PyExc_AttributeError)(cat(owner, " has no attribute '", text_of(name), "'").c_str());
  error.attr("name") = name;
  error.attr("obj") = object;
  PyErr_SetObject(PyExc_AttributeError, error.ptr());
  throw nb::python_error();
}

void Interpreter::set_attribute(nb::handle object, nb::handle name, nb::handle value) {
  if (is_symbolic(object)) return set_attribute(tracer.pinned(object), name, value);
  const nb::object method = special(object, value ? "__setattr__"_id : "__delattr__"_id);
  call_method(method, object, value ? arguments_of(name, value) : arguments_of(name));
}

void Interpreter::set_with_descriptor(nb::handle descriptor, nb::handle object, nb::handle value) {
  if (is_field(descriptor)) {
    if (is_python_class(PyDescr_TYPE(descriptor.ptr())) && !tracer.is_proxy(object))
      return ledger.store_field(object, descriptor, value);
    if (tracer.is_tensor(object)) {
      if (!value)
        throw Unsupported(cat("the program deletes .", text_of(PyDescr_NAME(descriptor.ptr())), " of a tensor"));
      inspect(value, Depth::kArgument);
      return tracer.set_attribute(object, PyDescr_NAME(descriptor.ptr()), value);
    }
    if (is_singleton(object) && !ledger.is_new_class(object)) ledger.anchor(object);
    return ledger.store_field(object, descriptor, value);
  }
  const nb::handle name = value ? "__set__"_id : "__delete__"_id;
  const nb::object method = special(descriptor, name);
  if (!method) raise_with_value(PyExc_AttributeError, name);
  call_method(method, descriptor, value ? arguments_of(object, value) : arguments_of(object));
}

// What `object.__setattr__` and `type.__setattr__` do.
void Interpreter::set_generic_attribute(nb::handle object, nb::handle name, nb::handle value) {
  const nb::object attribute = special(object, name);
  if (attribute && is_data_descriptor(attribute)) return set_with_descriptor(attribute, object, value);
  if (PyType_Check(object.ptr())) return ledger.store_class_attribute(object, name, value);
  const nb::object dict = ledger.instance_dict(object);
  if (!dict) {
    checked_status(PyObject_GenericSetAttr(object.ptr(), name.ptr(), value.ptr()));  // Raises AttributeError.
  } else if (!value && !ledger.contains(dict, name)) {
    raise_no_attribute(object, name);
  } else {
    ledger.store_item(dict, name, value);
  }
}

}  // namespace fulmen::interpreter
