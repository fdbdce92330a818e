// Operators and the other protocols that Python spells with special methods.
#include <array>

#include "base/error.h"
#include "interpreter/interpreter.h"

namespace fulmen::interpreter {
namespace {

struct BinaryOperator {
  const char* symbol;
  const char* name;
  binaryfunc native;
};

PyObject* power(PyObject* base, PyObject* exponent) { return PyNumber_Power(base, exponent, Py_None); }

// In the order of BINARY_OP's argument. The in-place forms follow in the same order.
const std::array<BinaryOperator, 13> kBinaryOperators = {{
    {"+", "add", PyNumber_Add},
    {"&", "and", PyNumber_And},
    {"//", "floordiv", PyNumber_FloorDivide},
    {"<<", "lshift", PyNumber_Lshift},
    {"@", "matmul", PyNumber_MatrixMultiply},
    {"*", "mul", PyNumber_Multiply},
    {"%", "mod", PyNumber_Remainder},
    {"|", "or", PyNumber_Or},
    {"**", "pow", power},
    {">>", "rshift", PyNumber_Rshift},
    {"-", "sub", PyNumber_Subtract},
    {"/", "truediv", PyNumber_TrueDivide},
    {"^", "xor", PyNumber_Xor},
}};

nb::object method_name(const char* prefix, const char* name) {
  return checked(PyUnicode_InternFromString(cat("__", prefix, name, "__").c_str()));
}

bool are_numbers(const Interpreter& in, nb::handle left, nb::handle right) {
  const auto is_number = [&](nb::handle object) {
    const PyTypeObject* type = in.class_of(object);
    return type == &PyLong_Type || type == &PyFloat_Type || type == &PyBool_Type;
  };
  return is_number(left) && is_number(right);
}

bool is_answer(const nb::object& result) { return result && !result.is(Py_NotImplemented); }

// `+` and `*` of a built-in sequence come last, after the other operand's reflected method.
bool is_sequence_slot(nb::handle method) {
  if (!method || !has_type(method, PyWrapperDescr_Type)) return false;
  const PySequenceMethods* slots = PyDescr_TYPE(method.ptr())->tp_as_sequence;
  void* wrapped = reinterpret_cast<PyWrapperDescrObject*>(method.ptr())->d_wrapped;
  return slots != nullptr &&
         (wrapped == reinterpret_cast<void*>(slots->sq_concat) || wrapped == reinterpret_cast<void*>(slots->sq_repeat));
}

}  // namespace

bool Interpreter::truth(nb::handle object) {
  if (object.is(Py_True)) return true;
  if (object.is(Py_False) || object.is_none()) return false;
  if (is_atom(object)) return checked_status(PyObject_IsTrue(object.ptr())) != 0;
  if (const nb::object method = special(object, "__bool__"_id)) {
    const nb::object result = call_method(method, object);
    if (PyBool_Check(result.ptr())) return result.is(Py_True);
    raise_error(PyExc_TypeError, cat("__bool__ should return bool, returned ", class_of(result)->tp_name));
  }
  return !special(object, "__len__"_id) || truth(length(object));
}

nb::object Interpreter::length(nb::handle object) {
  const nb::object method = special(object, "__len__"_id);
  if (!method) raise_error(PyExc_TypeError, cat("object of type '", class_of(object)->tp_name, "' has no len()"));
  nb::object size = call_method(method, object);
  if (tracer.number_type(size) != &PyLong_Type) size = checked(PyNumber_Index(to_number(size).ptr()));
  if (size < nb::int_(0)) raise_error(PyExc_ValueError, "__len__() should return >= 0");
  return size;
}

nb::object Interpreter::unary(nb::handle name, nb::handle operand) {
  if (const nb::object method = special(operand, name)) return call_method(method, operand);
  const char* symbol = name.is("__neg__"_id) ? "-" : (name.is("__pos__"_id) ? "+" : "~");
  raise_error(PyExc_TypeError, cat("bad operand type for unary ", symbol, ": '", class_of(operand)->tp_name, "'"));
}

nb::object Interpreter::binary(int operation, nb::handle left, nb::handle right) {
  const bool in_place = operation >= kFirstInPlaceOperator;
  const BinaryOperator& op = kBinaryOperators[operation % kBinaryOperators.size()];
  if ((is_atom(left) && is_atom(right)) || are_numbers(*this, left, right))
    return checked(op.native(left.ptr(), right.ptr()));
  const auto attempt = [&](const nb::object& method, nb::handle self, nb::handle other) {
    return method ? call_method(method, self, arguments_of(other)) : nb::object();
  };
  nb::object result;
  if (in_place && is_answer(result = attempt(special(left, method_name("i", op.name)), left, right))) return result;

  const nb::object reflected_name = method_name("r", op.name);
  const nb::object forward = special(left, method_name("", op.name));
  const nb::object reflected = class_of(left) == class_of(right) ? nb::object() : special(right, reflected_name);
  const bool overrides = reflected && PyType_IsSubtype(class_of(right), class_of(left)) != 0 &&
                         !reflected.is(special(left, reflected_name));
  const bool right_first = overrides || (is_sequence_slot(forward) && !is_sequence_slot(reflected));
  if (right_first && is_answer(result = attempt(reflected, right, left))) return result;
  if (is_answer(result = attempt(forward, left, right))) return result;
  if (!right_first && is_answer(result = attempt(reflected, right, left))) return result;
  raise_error(PyExc_TypeError, cat("unsupported operand type(s) for ", op.symbol,
                                   in_place ? "=" : (op.native == power ? " or pow()" : ""), ": '",
                                   class_of(left)->tp_name, "' and '", class_of(right)->tp_name, "'"));
}

nb::object Interpreter::compare(int operation, nb::handle left, nb::handle right) {
  if ((is_value(left) && is_value(right)) || are_numbers(*this, left, right))
    return checked(PyObject_RichCompare(left.ptr(), right.ptr(), operation));
  static const std::array names{"__lt__"_id, "__le__"_id, "__eq__"_id, "__ne__"_id, "__gt__"_id, "__ge__"_id};
  constexpr std::array kSymbols{"<", "<=", "==", "!=", ">", ">="};
  constexpr std::array kMirrored{Py_GT, Py_GE, Py_EQ, Py_NE, Py_LT, Py_LE};
  const auto attempt = [&](bool mirrored) {
    const nb::handle self = mirrored ? right : left;
    return call_method(special(self, names[mirrored ? kMirrored[operation] : operation]), self,
                       arguments_of(mirrored ? left : right));
  };
  const bool right_first = class_of(left) != class_of(right) && PyType_IsSubtype(class_of(right), class_of(left)) != 0;
  nb::object result;
  if (is_answer(result = attempt(right_first)) || is_answer(result = attempt(!right_first))) return result;
  if (operation == Py_EQ || operation == Py_NE) return boolean(identical(left, right) == (operation == Py_EQ));
  raise_error(PyExc_TypeError, cat("'", kSymbols[operation], "' not supported between instances of '",
                                   class_of(left)->tp_name, "' and '", class_of(right)->tp_name, "'"));
}

bool Interpreter::identical(nb::handle left, nb::handle right) {
  if (left.is(right)) return true;
  if ((is_symbolic(left) || is_symbolic(right)) && class_of(left) == class_of(right))
    return truth(compare(Py_EQ, left, right));
  // NumPy may give back an array that it was given, so only the real ones can tell.
  if (PyTypeObject* kind = tracer.array_type(left); kind != nullptr && kind == tracer.array_type(right)) {
    static const nb::handle is = find_object("operator", "is_");
    return truth(tracer.call(is, nb::make_tuple(left, right), {}));
  }
  if (left.type().is(right.type()) && ledger.has_source(left) && ledger.has_source(right)) {
    ledger.keep_distinct(left);
    ledger.keep_distinct(right);
  }
  return false;
}

bool Interpreter::contains(nb::handle container, nb::handle item) {
  if (const nb::object method = special(container, "__contains__"_id))
    return truth(call_method(method, container, arguments_of(item)));
  const nb::object iterator = get_iterator(container);
  while (const nb::object element = next(iterator)) {
    if (identical(element, item) || truth(compare(Py_EQ, element, item))) return true;
  }
  return false;
}

nb::object Interpreter::get_item(nb::handle container, nb::handle key) {
  if (PyTuple_CheckExact(container.ptr()) && PyLong_CheckExact(key.ptr()))
    return checked(PyObject_GetItem(container.ptr(), key.ptr()));
  if (const nb::object method = special(container, "__getitem__"_id))
    return call_method(method, container, arguments_of(key));
  if (!PyType_Check(container.ptr())) {
    raise_error(PyExc_TypeError, cat("'", class_of(container)->tp_name, "' object is not subscriptable"));
  }
  if (as_type(container) == &PyType_Type) return checked(Py_GenericAlias(container.ptr(), key.ptr()));
  if (const nb::object method = try_attribute(container, "__class_getitem__"_id))
    return call(method, arguments_of(key));
  raise_error(PyExc_TypeError, cat("type '", as_type(container)->tp_name, "' is not subscriptable"));
}

void Interpreter::set_item(nb::handle container, nb::handle key, nb::handle value) {
  const nb::object method = special(container, value ? "__setitem__"_id : "__delitem__"_id);
  if (!method) {
    raise_error(PyExc_TypeError,
                cat("'", class_of(container)->tp_name,
                    value ? "' object does not support item assignment" : "' object doesn't support item deletion"));
  }
  call_method(method, container, value ? arguments_of(key, value) : arguments_of(key));
}

nb::object Interpreter::get_iterator(nb::handle iterable) {
  if (PyTuple_CheckExact(iterable.ptr())) return checked(PyObject_GetIter(iterable.ptr()));
  const nb::object method = special(iterable, "__iter__"_id);
  if (!method && special(iterable, "__getitem__"_id)) return call_helper("iterate_by_index", arguments_of(iterable));
  if (!method || method.is_none())
    raise_error(PyExc_TypeError, cat("'", class_of(iterable)->tp_name, "' object is not iterable"));
  nb::object iterator = call_method(method, iterable);
  if (special(iterator, "__next__"_id)) return iterator;
  raise_error(PyExc_TypeError, cat("iter() returned non-iterator of type '", class_of(iterator)->tp_name, "'"));
}

nb::object Interpreter::next(nb::handle iterator) {
  count_step();
  ledger.before_measuring(iterator);
  PyTypeObject* type = Py_TYPE(iterator.ptr());
  if (type == generator_type()) return resume(iterator, nb::none(), {}, nullptr);
  if (!is_python_class(type) && PyIter_Check(iterator.ptr()) != 0 && !ledger.has_source(iterator)) {
    // What a C iterator made by the trace reads was guarded, or wrapped, when it was made.
    nb::object item = nb::steal(PyIter_Next(iterator.ptr()));
    if (item || PyErr_Occurred() == nullptr) return item;
    nb::python_error error;
    rethrow_if_stopped();
    throw std::move(error);
  }
  const nb::object method = special(iterator, "__next__"_id);
  if (!method) raise_error(PyExc_TypeError, cat("'", class_of(iterator)->tp_name, "' object is not an iterator"));
  try {
    return call_method(method, iterator);
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_StopIteration)) throw;
    return {};
  }
}

std::vector<nb::object> Interpreter::collect(nb::handle iterable) {
  std::vector<nb::object> items;
  if (PyTuple_CheckExact(iterable.ptr()) || PyList_CheckExact(iterable.ptr())) {
    ledger.read_contents(iterable);
    for (PyObject* item : elements(ledger.view(iterable))) items.push_back(nb::borrow(item));
    return items;
  }
  const nb::object iterator = get_iterator(iterable);
  while (nb::object item = next(iterator)) items.push_back(std::move(item));
  return items;
}

nb::object Interpreter::to_number(nb::handle object) {
  PyObject* raw = object.ptr();
  if (PySlice_Check(raw)) {
    const auto* slice = reinterpret_cast<PySliceObject*>(raw);
    const std::array parts{to_number(slice->start), to_number(slice->stop), to_number(slice->step)};
    return checked(PySlice_New(parts[0].ptr(), parts[1].ptr(), parts[2].ptr()));
  }
  if (is_atom(object) || PyLong_Check(raw) || PyFloat_Check(raw)) return nb::borrow(object);
  if (is_symbolic(object)) return tracer.pinned(object);
  for (const nb::handle name : {"__index__"_id, "__float__"_id}) {
    if (const nb::object method = special(object, name)) return tracer.pinned(call_method(method, object));
  }
  return nb::borrow(object);
}

nb::object Interpreter::to_text(nb::handle method_name, nb::handle object) {
  nb::object text = call_method(special(object, method_name), object);
  if (PyUnicode_Check(text.ptr())) return text;
  raise_error(PyExc_TypeError, cat(text_of(method_name), " returned non-string (type ", class_of(text)->tp_name, ")"));
}

nb::object Interpreter::format(nb::handle object, nb::handle specification) {
  if (is_value(object)) return checked(PyObject_Format(object.ptr(), specification.ptr()));
  nb::object text = call_method(special(object, "__format__"_id), object, arguments_of(specification));
  if (PyUnicode_Check(text.ptr())) return text;
  raise_error(PyExc_TypeError, cat("__format__ must return a str, not ", class_of(text)->tp_name));
}

namespace {

// The members of a tuple or a union of classes, or null.
nb::object alternatives(Interpreter& in, nb::handle classes) {
  if (is_union(classes)) return in.get_attribute(classes, "__args__"_id);
  return PyTuple_Check(classes.ptr()) ? nb::borrow(classes) : nb::object();
}

}  // namespace

bool Interpreter::is_instance(nb::handle object, nb::handle classes) {
  if (visible_type(object).is(classes)) return true;
  if (const nb::object options = alternatives(*this, classes)) {
    return std::ranges::any_of(elements(options), [&](PyObject* option) { return is_instance(object, option); });
  }
  const nb::object check = special(classes, "__instancecheck__"_id);
  if (!check) raise_error(PyExc_TypeError, "isinstance() arg 2 must be a type, a tuple of types, or a union");
  return truth(call_method(check, classes, arguments_of(object)));
}

bool Interpreter::is_subclass(nb::handle type, nb::handle classes) {
  if (const nb::object options = alternatives(*this, classes)) {
    return std::ranges::any_of(elements(options), [&](PyObject* option) { return is_subclass(type, option); });
  }
  const nb::object check = special(classes, "__subclasscheck__"_id);
  if (!check) raise_error(PyExc_TypeError, "issubclass() arg 2 must be a class, a tuple of classes, or a union");
  return truth(call_method(check, classes, arguments_of(type)));
}

}  // namespace fulmen::interpreter
