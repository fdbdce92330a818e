#pragma once

#include <algorithm>
#include <span>
#include <string>

#include "torch/python.h"

// Facts about Python objects, found without running any of the program's code.
namespace fulmen::interpreter {

template <size_t N>
struct Literal {
  constexpr Literal(const char (&source)[N]) { std::copy_n(source, N, text); }  // NOLINT: made from a literal
  char text[N]{};                                                               // NOLINT(modernize-avoid-c-arrays)
};

// An interned Python string: `"__init__"_id`.
template <Literal kName>
nb::handle operator""_id() {
  static PyObject* const interned = PyUnicode_InternFromString(kName.text);
  return interned;
}

inline nb::handle as_handle(PyTypeObject* type) { return reinterpret_cast<PyObject*>(type); }
inline PyTypeObject* as_type(nb::handle type) { return reinterpret_cast<PyTypeObject*>(type.ptr()); }
inline bool has_type(nb::handle object, PyTypeObject& type) { return Py_TYPE(object.ptr()) == &type; }
inline nb::object boolean(bool value) { return nb::borrow(value ? Py_True : Py_False); }
inline int checked_status(int status) {
  if (status < 0) throw nb::python_error();
  return status;
}

// The object at a dotted path below a module, or null. It is kept alive for good.
nb::handle find_object(const char* module, std::string_view path);
PyTypeObject* deque_type();
bool is_union(nb::handle object);           // Such as `int | None`.
bool is_method_wrapper(nb::handle object);  // A bound special method of a C class.

// Immutable, compared by value, and holding nothing mutable: numbers, strings, devices, code.
bool is_atom(nb::handle object);
// An atom, or a plain tuple of values.
bool is_value(nb::handle object);
// A value of which there is only one object, such as None or a small int.
bool is_unique(nb::handle value);
// Guarded by identity: classes, C functions, and C objects that hold no references, such as dtypes.
bool is_singleton(nb::handle object);
// Memory whose contents may change, such as a NumPy array.
bool is_mutable_buffer(nb::handle object);
// May be baked into a prologue or an epilogue.
bool is_constant(nb::handle object);
// Equal in type and value. Tells 0.0 from -0.0, and takes a NaN for itself.
bool same_value(PyObject* left, PyObject* right);

// The same object, or the same value, or tuples of such. Either may be null.
bool is_interchangeable(nb::handle left, nb::handle right);

// Made by a `class` statement, as opposed to C.
bool is_python_class(PyTypeObject* type);
// The nearest base that C implements.
PyTypeObject* native_base(PyTypeObject* type);
bool has_instance_dict(PyTypeObject* type);
nb::handle type_dict(PyTypeObject* type);

// A dict, list, set, frozenset or deque, or an instance of a subclass. The functions below ignore overrides.
bool is_container(nb::handle object);
Py_ssize_t container_size(nb::handle container);
nb::object container_keys(nb::handle container);      // A tuple of its elements, or of a dict's keys.
nb::object container_contents(nb::handle container);  // The same, with each key of a dict followed by its value.
void refill(nb::handle container, std::span<PyObject* const> contents);
nb::object copy_container(nb::handle container);                     // Of the same class, sharing its attributes.
nb::object element_at(nb::handle list_or_deque, Py_ssize_t index);   // Null if out of range. It may be negative.
nb::handle dict_find(nb::handle dict, nb::handle key);               // Null if absent.
void dict_store(nb::handle dict, nb::handle key, nb::handle value);  // A null value deletes.
nb::handle mapping_behind(nb::handle mapping_proxy);

// Through a C descriptor, whose error they throw. A null value deletes.
nb::object get_field(nb::handle object, nb::handle descriptor);
void set_field(nb::handle object, nb::handle descriptor, nb::handle value);
nb::object find_field(nb::handle object, nb::handle descriptor);  // Null in place of an error.
// What reading the field would do after that assignment, which no other code gets to see.
nb::object try_field(nb::handle object, nb::handle descriptor, nb::handle value);

// The elements of a tuple or a list.
inline std::span<PyObject* const> elements(nb::handle sequence) {
  return {PySequence_Fast_ITEMS(sequence.ptr()), static_cast<size_t>(Py_SIZE(sequence.ptr()))};
}
nb::object tuple_of(std::span<const nb::object> items);

std::string text_of(nb::handle string);
std::string qualified_name(nb::handle object);  // Of a class or function, for messages.
// A short Python expression that stands for the object in printed code.
std::string describe(nb::handle object);

[[noreturn]] void raise_error(PyObject* type, const std::string& message);

}  // namespace fulmen::interpreter
