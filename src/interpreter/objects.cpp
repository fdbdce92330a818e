#include "interpreter/objects.h"

#include <bit>

#include "base/error.h"

namespace fulmen::interpreter {
namespace {

bool same_bits(double left, double right) { return std::bit_cast<uint64_t>(left) == std::bit_cast<uint64_t>(right); }

bool holds_no_references(PyTypeObject* type) {
  return !PyType_IS_GC(type) && !has_instance_dict(type) && type->tp_iternext == nullptr;
}

PyTypeObject* pattern_type() {
  static PyTypeObject* const type = as_type(find_object("re", "Pattern"));
  return type;
}

nb::object drain(PyTypeObject* base, nb::handle container) {
  return checked(PySequence_Tuple(checked(base->tp_iter(container.ptr())).ptr()));
}

}  // namespace

nb::handle find_object(const char* module, std::string_view path) {
  nb::object found = nb::module_::import_(module);
  while (found && !path.empty()) {
    const size_t end = std::min(path.find('.'), path.size());
    found = nb::getattr(found, std::string(path.substr(0, end)).c_str(), nb::handle());
    path.remove_prefix(std::min(end + 1, path.size()));
  }
  return found.release();
}

PyTypeObject* deque_type() {
  static PyTypeObject* const type = as_type(find_object("collections", "deque"));
  return type;
}

bool is_union(nb::handle object) {
  static const nb::handle type = find_object("types", "UnionType");
  return object.type().is(type);
}

bool is_method_wrapper(nb::handle object) {
  static const nb::handle type = find_object("types", "MethodWrapperType");
  return object.type().is(type);
}

bool is_atom(nb::handle object) {
  PyTypeObject* type = Py_TYPE(object.ptr());
  if (type == &PyUnicode_Type || type == &PyLong_Type || object.is_none()) return true;
  if (holds_no_references(type)) {
    const bool hashable = type->tp_hash != nullptr && type->tp_hash != PyObject_HashNotImplemented;
    const bool by_value = type->tp_richcompare != nullptr && type->tp_richcompare != PyBaseObject_Type.tp_richcompare;
    return (hashable && by_value) || object.is(Py_Ellipsis) || object.is(Py_NotImplemented);
  }
  return type == pattern_type() || type == &PyCode_Type;
}

bool is_value(nb::handle object) {
  if (!PyTuple_CheckExact(object.ptr())) return is_atom(object);
  return std::ranges::all_of(elements(object), [](PyObject* item) { return is_value(item); });
}

bool is_unique(nb::handle value) {
  PyObject* raw = value.ptr();
  if (PyLong_CheckExact(raw)) return value >= nb::int_(-5) && value <= nb::int_(256);
  return value.is_none() || PyBool_Check(raw) || value.is(Py_Ellipsis) || value.is(Py_NotImplemented) ||
         (PyTuple_CheckExact(raw) && Py_SIZE(raw) == 0);
}

bool is_singleton(nb::handle object) {
  PyTypeObject* type = Py_TYPE(object.ptr());
  if (PyType_Check(object.ptr())) return true;
  if (PyCFunction_Check(object.ptr())) {
    PyObject* self = PyCFunction_GET_SELF(object.ptr());
    return self == nullptr || PyModule_Check(self) || is_singleton(self) || is_atom(self);
  }
  return type == &PyMethodDescr_Type || type == &PyWrapperDescr_Type || type == &PyGetSetDescr_Type ||
         type == &PyMemberDescr_Type || type == &PyClassMethodDescr_Type || type == &PyInstanceMethod_Type ||
         (holds_no_references(type) && !is_atom(object) && !is_mutable_buffer(object));
}

bool is_mutable_buffer(nb::handle object) {
  return PyObject_CheckBuffer(object.ptr()) != 0 && !is_atom(object) && !PyBytes_Check(object.ptr());
}

bool is_constant(nb::handle object) {
  if (!PyTuple_CheckExact(object.ptr())) return is_atom(object) || is_singleton(object);
  return std::ranges::all_of(elements(object), [](PyObject* item) { return is_constant(item); });
}

bool same_value(PyObject* left, PyObject* right) {
  if (left == right) return true;
  if (Py_TYPE(left) != Py_TYPE(right)) return false;
  if (PyFloat_Check(left)) return same_bits(PyFloat_AS_DOUBLE(left), PyFloat_AS_DOUBLE(right));
  if (PyComplex_Check(left)) {
    return same_bits(PyComplex_RealAsDouble(left), PyComplex_RealAsDouble(right)) &&
           same_bits(PyComplex_ImagAsDouble(left), PyComplex_ImagAsDouble(right));
  }
  if (PyTuple_CheckExact(left)) return std::ranges::equal(elements(left), elements(right), same_value);
  if (checked_status(PyObject_RichCompareBool(left, right, Py_EQ)) == 0) return false;
  if (PyLong_Check(left) || PyUnicode_Check(left) || PyBytes_Check(left) || PyCode_Check(left)) return true;
  // Equal ranges, decimals and NumPy zeros can still differ.
  return nb::repr(left).equal(nb::repr(right));
}

bool is_interchangeable(nb::handle left, nb::handle right) {
  if (left.is(right) || !left || !right) return left.is(right);
  if (PyTuple_CheckExact(left.ptr()) && PyTuple_CheckExact(right.ptr())) {
    return std::ranges::equal(elements(left), elements(right),
                              [](PyObject* a, PyObject* b) { return is_interchangeable(a, b); });
  }
  return is_atom(left) && same_value(left.ptr(), right.ptr());
}

bool is_python_class(PyTypeObject* type) {
  static const auto traverse = as_type(find_object("abc", "ABCMeta"))->tp_traverse;
  return type->tp_traverse == traverse && PyType_HasFeature(type, Py_TPFLAGS_HEAPTYPE) != 0;
}

PyTypeObject* native_base(PyTypeObject* type) {
  while (is_python_class(type)) type = type->tp_base;
  return type;
}

bool has_instance_dict(PyTypeObject* type) {
  return type->tp_dictoffset != 0 || PyType_HasFeature(type, Py_TPFLAGS_MANAGED_DICT) != 0;
}

nb::handle type_dict(PyTypeObject* type) {
#if PY_VERSION_HEX >= 0x030C0000
  return checked(PyType_GetDict(type));  // The type keeps it alive.
#else
  return type->tp_dict;
#endif
}

bool is_container(nb::handle object) {
  PyObject* raw = object.ptr();
  return PyDict_Check(raw) || PyList_Check(raw) || PyAnySet_Check(raw) || PyObject_TypeCheck(raw, deque_type());
}

Py_ssize_t container_size(nb::handle container) {
  PyObject* raw = container.ptr();
  if (PyDict_Check(raw)) return PyDict_GET_SIZE(raw);
  if (PyList_Check(raw) || PyTuple_Check(raw)) return Py_SIZE(raw);
  return PyAnySet_Check(raw) ? PySet_GET_SIZE(raw) : deque_type()->tp_as_sequence->sq_length(raw);
}

nb::object container_keys(nb::handle container) {
  PyObject* raw = container.ptr();
  if (PyList_Check(raw)) return checked(PyList_AsTuple(raw));
  if (!PyDict_Check(raw)) return drain(PyAnySet_Check(raw) ? &PySet_Type : deque_type(), container);
  if (PyODict_Check(raw)) return drain(&PyODict_Type, container);
  nb::object keys = checked(PyTuple_New(PyDict_GET_SIZE(raw)));
  PyObject* key = nullptr;
  for (Py_ssize_t position = 0, i = 0; PyDict_Next(raw, &position, &key, nullptr) != 0; ++i) {
    PyTuple_SET_ITEM(keys.ptr(), i, Py_NewRef(key));
  }
  return keys;
}

nb::object container_contents(nb::handle container) {
  nb::object keys = container_keys(container);
  if (!PyDict_Check(container.ptr())) return keys;
  std::vector<nb::object> contents;
  for (nb::handle key : elements(keys)) {
    contents.push_back(nb::borrow(key));
    contents.push_back(nb::borrow(dict_find(container, key)));
    if (!contents.back()) throw Unsupported("a dict cannot find one of its own keys");
  }
  return tuple_of(contents);
}

void refill(nb::handle container, std::span<PyObject* const> contents) {
  PyObject* raw = container.ptr();
  if (PyDict_Check(raw)) {
    if (PyDict_GET_SIZE(raw) > 0) as_handle(PyODict_Check(raw) ? &PyODict_Type : &PyDict_Type).attr("clear")(container);
    for (size_t i = 0; i < contents.size(); i += 2) dict_store(container, contents[i], contents[i + 1]);
  } else if (PyList_Check(raw)) {
    checked_status(PyList_SetSlice(raw, 0, PY_SSIZE_T_MAX, nullptr));
    for (PyObject* item : contents) checked_status(PyList_Append(raw, item));
  } else if (PySet_Check(raw)) {
    checked_status(PySet_Clear(raw));
    for (PyObject* item : contents) checked_status(PySet_Add(raw, item));
  } else {
    as_handle(deque_type()).attr("clear")(container);
    for (nb::handle item : contents) as_handle(deque_type()).attr("append")(container, item);
  }
}

nb::object copy_container(nb::handle container) {
  PyObject* raw = container.ptr();
  if (PyFrozenSet_Check(raw)) return nb::borrow(container);
  if (PyDict_CheckExact(raw)) return checked(PyDict_Copy(raw));
  PyTypeObject* base = native_base(Py_TYPE(raw));
  PyTypeObject* type = Py_TYPE(raw)->tp_finalize == nullptr ? Py_TYPE(raw) : base;
  nb::object copy = checked(base->tp_new(type, nb::tuple().ptr(), nullptr));
  if (PyObject_TypeCheck(raw, deque_type())) {
    const nb::handle deque = as_handle(deque_type());
    deque.attr("__init__")(copy, nb::tuple(), deque.attr("maxlen").attr("__get__")(container));
  } else if (const nb::handle factory = _PyType_Lookup(base, "default_factory"_id.ptr())) {
    factory.attr("__set__")(copy, factory.attr("__get__")(container));
  }
  if (is_python_class(type) && has_instance_dict(type))
    checked_status(PyObject_GenericSetDict(copy.ptr(), checked(PyObject_GenericGetDict(raw, nullptr)).ptr(), nullptr));
  if (PySet_Check(raw)) {
    as_handle(&PySet_Type).attr("update")(copy, container);  // Its elements then mostly keep their order.
  } else {
    refill(copy, elements(container_contents(container)));
  }
  return copy;
}

nb::object element_at(nb::handle list_or_deque, Py_ssize_t index) {
  const Py_ssize_t size = container_size(list_or_deque);
  if (index < -size || index >= size) return {};
  PyTypeObject* base = PyList_Check(list_or_deque.ptr()) ? &PyList_Type : deque_type();
  return checked(base->tp_as_sequence->sq_item(list_or_deque.ptr(), index < 0 ? index + size : index));
}

nb::handle dict_find(nb::handle dict, nb::handle key) {
  PyObject* value = PyDict_GetItemWithError(dict.ptr(), key.ptr());
  if (value == nullptr && PyErr_Occurred() != nullptr) throw nb::python_error();
  return value;
}

void dict_store(nb::handle dict, nb::handle key, nb::handle value) {
  PyObject* raw = dict.ptr();
  const bool ordered = !PyDict_CheckExact(raw) && PyODict_Check(raw);
  if (value) {
    checked_status((ordered ? PyODict_SetItem : PyDict_SetItem)(raw, key.ptr(), value.ptr()));
  } else {
    checked_status((ordered ? PyODict_DelItem : PyDict_DelItem)(raw, key.ptr()));
  }
}

nb::handle mapping_behind(nb::handle mapping_proxy) {
  PyObject* mapping = nullptr;
  const auto remember = [](PyObject* referent, void* found) {
    *static_cast<PyObject**>(found) = referent;
    return 0;
  };
  PyDictProxy_Type.tp_traverse(mapping_proxy.ptr(), remember, static_cast<void*>(&mapping));
  return mapping;
}

nb::object get_field(nb::handle object, nb::handle descriptor) {
  return checked(Py_TYPE(descriptor.ptr())->tp_descr_get(descriptor.ptr(), object.ptr(), object.type().ptr()));
}

void set_field(nb::handle object, nb::handle descriptor, nb::handle value) {
  checked_status(Py_TYPE(descriptor.ptr())->tp_descr_set(descriptor.ptr(), object.ptr(), value.ptr()));
}

nb::object find_field(nb::handle object, nb::handle descriptor) {
  nb::object value = nb::steal(Py_TYPE(descriptor.ptr())->tp_descr_get(descriptor.ptr(), object.ptr(), nullptr));
  if (!value) PyErr_Clear();
  return value;
}

nb::object try_field(nb::handle object, nb::handle descriptor, nb::handle value) {
  const nb::object old = find_field(object, descriptor);
  if (value || old) set_field(object, descriptor, value);
  try {
    nb::object found = get_field(object, descriptor);
    set_field(object, descriptor, old);
    return found;
  } catch (const nb::python_error&) {
    if (value || old) set_field(object, descriptor, old);
    throw;
  }
}

nb::object tuple_of(std::span<const nb::object> items) {
  nb::object tuple = checked(PyTuple_New(std::ssize(items)));
  for (Py_ssize_t i = 0; i < std::ssize(items); ++i) PyTuple_SET_ITEM(tuple.ptr(), i, Py_NewRef(items[i].ptr()));
  return tuple;
}

std::string text_of(nb::handle string) {
  const nb::object bytes = checked(PyUnicode_AsEncodedString(string.ptr(), "utf-8", "backslashreplace"));
  return {PyBytes_AS_STRING(bytes.ptr()), static_cast<size_t>(PyBytes_GET_SIZE(bytes.ptr()))};
}

std::string qualified_name(nb::handle object) {
  // The qualified name of a function from a binding library names a helper object that users never see.
  PyObject* self = PyCFunction_Check(object.ptr()) ? PyCFunction_GET_SELF(object.ptr()) : nullptr;
  const bool has_helper = self != nullptr && !PyType_Check(self) && !is_atom(self) && is_singleton(self);
  const nb::object name = nb::getattr(object, has_helper ? "__name__"_id : "__qualname__"_id, nb::none());
  if (!PyUnicode_Check(name.ptr())) return cat("a ", Py_TYPE(object.ptr())->tp_name);
  const nb::object module = nb::getattr(object, "__module__"_id, nb::none());
  const bool prefixed = PyUnicode_Check(module.ptr()) && text_of(module) != "builtins";
  return single_line(prefixed ? cat(text_of(module), ".", text_of(name)) : text_of(name));
}

std::string describe(nb::handle object) {
  PyObject* raw = object.ptr();
  if (PyUnicode_CheckExact(raw)) return python_string(text_of(object));
  if (PyFloat_CheckExact(raw)) return python_float(PyFloat_AS_DOUBLE(raw));
  if (PyTuple_CheckExact(raw)) {
    return cat("(", join(elements(object), ", ", describe), Py_SIZE(raw) == 1 ? ",)" : ")");
  }
  if (PyCode_Check(raw)) return cat("code(", describe(object.attr("co_qualname")), ")");
  if (PyLong_CheckExact(raw) && nb::cast<size_t>(object.attr("bit_length")()) > 256) {
    return text_of(checked(PyNumber_ToBase(raw, 16)));
  }
  if (is_atom(object) || (holds_no_references(Py_TYPE(raw)) && PyObject_CheckBuffer(raw) == 0)) {
    const std::string text = single_line(text_of(nb::repr(object)));
    const bool is_builtin = PyBytes_CheckExact(raw) || PyNumber_Check(raw) != 0 || PyRange_Check(raw);
    const bool is_expression = text.find_first_of("<\\\"#") == std::string::npos && !has_type(object, *pattern_type());
    return is_expression || (is_builtin && text.front() != '<') ? text : cat("named(", python_string(text), ")");
  }
  const bool named = is_singleton(object) || PyFunction_Check(raw) || PyCFunction_Check(raw);
  const std::string name = named ? qualified_name(object) : cat("a ", qualified_name(object.type()));
  const bool is_path =
      std::ranges::all_of(name, [](unsigned char c) { return std::isalnum(c) || c == '_' || c == '.'; });
  return is_path ? name : cat("named(", python_string(name), ")");
}

void raise_error(PyObject* type, const std::string& message) {
  PyErr_SetString(type, message.c_str());
  throw nb::python_error();
}

}  // namespace fulmen::interpreter
