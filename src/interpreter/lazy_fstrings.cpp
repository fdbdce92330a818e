#include "interpreter/lazy_fstrings.h"

namespace fulmen::interpreter {

nb::object LazyFStrings::make(nb::handle function, const std::vector<nb::object>& arguments) {
  bool is_lazy = false;
  const auto is_simple = [&](nb::handle part) {
    const bool is_symbolic = tracer_.number_type(part) != nullptr;
    is_lazy |= is_symbolic;
    return is_symbolic || is_value(part);
  };
  for (const nb::object& argument : arguments) {
    is_lazy |= recipe(argument) != nullptr;
    const bool is_tuple = PyTuple_Check(argument.ptr()) && !is_python_class(Py_TYPE(argument.ptr()));
    if (is_tuple ? !std::ranges::all_of(elements(argument), is_simple) : !is_simple(argument)) return {};
  }
  if (!is_lazy) return {};
  const nb::object shown = nb::steal(PyObject_CallObject(function.ptr(), tracer_.example(tuple_of(arguments)).ptr()));
  if (!shown) PyErr_Clear();
  if (!shown || PyUnicode_GET_LENGTH(shown.ptr()) == 0) return {};
  // A copy, since Python shares short strings.
  const Py_ssize_t length = PyUnicode_GET_LENGTH(shown.ptr());
  nb::object text = checked(PyUnicode_New(length, PyUnicode_MAX_CHAR_VALUE(shown.ptr())));
  if (PyUnicode_CopyCharacters(text.ptr(), 0, shown.ptr(), 0, length) < 0) throw nb::python_error();
  Entry& entry = recipes_[text.ptr()] = {text, {arguments}};
  entry.recipe.positional.insert(entry.recipe.positional.begin(), nb::borrow(function));
  return text;
}

const Arguments* LazyFStrings::recipe(nb::handle object) const {
  const auto found = recipes_.find(object.ptr());
  return found == recipes_.end() ? nullptr : &found->second.recipe;
}

void LazyFStrings::force_if_lazy(nb::handle object) {
  const auto node = recipes_.extract(object.ptr());
  if (node.empty()) return;
  for (const nb::object& part : node.mapped().recipe.positional) {
    force_if_lazy(part);
    tracer_.pinned(part);
  }
}

}  // namespace fulmen::interpreter
