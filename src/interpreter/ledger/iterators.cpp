#include "interpreter/ledger/iterators.h"

#include "interpreter/models/natives.h"

namespace fulmen::interpreter {
namespace {

nb::handle recipe_class() {
  static const nb::handle type = find_object("fulmen._lookasides.intrinsics", "IteratorRecipe");
  return type;
}

// Their own `__reduce__` copies the items that are left, and so would miss a later change to the dict.
nb::object recipe_for_dict(Ledger& ledger, nb::handle iterator) {
  const char* view = has_type(iterator, PyDictIterKey_Type)     ? "keys"
                     : has_type(iterator, PyDictIterValue_Type) ? "values"
                     : has_type(iterator, PyDictIterItem_Type)  ? "items"
                                                                : nullptr;
  const Py_ssize_t left = view == nullptr ? 0 : PyObject_LengthHint(iterator.ptr(), 0);
  if (left == 0) return {};
  const nb::object dict = find_object("gc", "get_referents")(iterator)[0];
  const nb::object resume = helpers().attr("iterate_over_rest");
  ledger.anchor(resume);
  const nb::object method = as_handle(&PyDict_Type).attr(view);
  return recipe_class()(resume, nb::make_tuple(method, dict, container_size(dict), left), nb::none());
}

nb::object recipe_if_alone(Ledger& ledger, nb::handle object, Py_ssize_t known_references) {
  if (Py_REFCNT(object.ptr()) > known_references || PyIter_Check(object.ptr()) == 0 || ledger.has_source(object))
    return nb::borrow(object);
  if (has_type(object, *callback_type())) return recipe_if_alone(ledger, callback_target(object), 1);
  const nb::object recipe = recipe_of(ledger, object);
  if (!recipe || !is_value(elements(recipe)[2])) return nb::borrow(object);
  std::vector<nb::object> arguments;
  for (PyObject* argument : elements(elements(recipe)[1])) arguments.push_back(recipe_if_alone(ledger, argument, 2));
  return recipe_class()(recipe[0], tuple_of(arguments), recipe[2]);
}

}  // namespace

nb::object recipe_of(Ledger& ledger, nb::handle iterator) {
  if (is_python_class(Py_TYPE(iterator.ptr())) || has_type(iterator, *generator_type())) return {};
  if (nb::object recipe = recipe_for_dict(ledger, iterator)) return recipe;
  const std::string module = text_of(nb::getattr(iterator.type(), "__module__"_id));
  // From 3.12, those of itertools warn or refuse.
  if (module != "builtins" && !module.ends_with("collections") && (module != "itertools" || PY_MINOR_VERSION > 11))
    return {};
  const nb::object reduced = nb::steal(PyObject_CallMethodNoArgs(iterator.ptr(), "__reduce__"_id.ptr()));
  if (!reduced) {
    PyErr_Clear();
    return {};
  }
  return recipe_class()(*reduced);
}

nb::object as_recipe(Ledger& ledger, nb::object iterator) {
  return iterator ? recipe_if_alone(ledger, iterator, 1) : iterator;
}

bool is_recipe(nb::handle object) { return object.type().is(recipe_class()); }

}  // namespace fulmen::interpreter
