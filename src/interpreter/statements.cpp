// The longer instructions: globals, imports, unpacking, `raise` and `match`.
#include "base/error.h"
#include "interpreter/interpreter.h"

namespace fulmen::interpreter {

nb::object Interpreter::load_global(const Frame& frame, nb::handle name) {
  if (nb::object value = ledger.dict_item(frame.globals, name)) return value;
  const nb::handle builtins = reinterpret_cast<PyFunctionObject*>(frame.function.ptr())->func_builtins;
  ledger.anchor(builtins);
  if (nb::object value = ledger.dict_item(builtins, name)) return value;
  raise_error(PyExc_NameError, cat("name '", text_of(name), "' is not defined"));
}

// The import itself really happens, once, as in eager. The trace depends only on what it leaves in `sys.modules`.
nb::object Interpreter::import_module(nb::handle name, nb::handle globals, nb::handle from_list, int level) {
  const nb::handle modules = PyImport_GetModuleDict();
  ledger.anchor(modules);
  const bool has_changed_search = ledger.is_written(modules) || ledger.is_written(PySys_GetObject("path")) ||
                                  ledger.has_stored(find_object("sys", "__dict__"), "path"_id);
  if (has_changed_search) throw Unsupported("the program imports a module after changing `sys.path` or `sys.modules`");
  const Py_ssize_t loaded = container_size(modules);
  nb::object module;
  try {
    module = checked(PyImport_ImportModuleLevelObject(name.ptr(), globals.ptr(), nullptr, from_list.ptr(), level));
  } catch (const nb::python_error& error) {
    const nb::object missing = nb::getattr(error.value(), "name", nb::none());
    if (error.matches(PyExc_ImportError) && PyUnicode_CheckExact(missing.ptr())) ledger.dict_item(modules, missing);
    throw;
  }
  if (container_size(modules) != loaded) {
    ledger.refresh_drafts();
    ledger.forget_imported_absences();
  }
  const nb::object full_name =
      level == 0 && truth(from_list) ? nb::borrow(name) : nb::getattr(module, "__name__"_id, name);
  if (!module.is(ledger.dict_item(modules, full_name))) ledger.anchor(module);
  return module;
}

nb::object Interpreter::import_from(nb::handle module, nb::handle name) {
  if (nb::object value = try_attribute(module, name)) return value;
  const nb::object package = get_attribute(module, "__name__"_id);
  const nb::object full_name = checked(PyUnicode_FromFormat("%S.%U", package.ptr(), name.ptr()));
  if (nb::object value = ledger.dict_item(PyImport_GetModuleDict(), full_name)) return value;
  raise_error(PyExc_ImportError,
              cat("cannot import name '", text_of(name), "' from '", text_of(nb::str(package)), "'"));
}

// `**mapping` in a dict display, or in a call, where a repeated key is an error.
void Interpreter::update_dict(nb::handle dict, nb::handle mapping, bool for_call) {
  const auto store = [&](nb::handle key, nb::handle value) {
    if (for_call && !PyUnicode_Check(key.ptr())) raise_error(PyExc_TypeError, "keywords must be strings");
    prepare_key(dict, key);
    if (for_call && dict_find(dict, key)) {
      raise_error(PyExc_TypeError, cat("got multiple values for keyword argument ", describe(key)));
    }
    ledger.store_item(dict, key, value);
  };
  if (PyDict_Check(mapping.ptr()) &&
      special(mapping, "__iter__"_id).is(_PyType_Lookup(&PyDict_Type, "__iter__"_id.ptr()))) {
    ledger.read_keys(mapping);
    const bool has_plain_keys = is_value(container_keys(ledger.view(mapping)));  // Then each value may stay symbolic.
    if (!has_plain_keys) ledger.read_contents(mapping);
    const nb::object contents = container_contents(ledger.view(mapping));
    for (size_t i = 0; i < elements(contents).size(); i += 2) {
      PyObject* key = elements(contents)[i];
      store(key, has_plain_keys ? ledger.dict_item(mapping, key) : nb::borrow(elements(contents)[i + 1]));
    }
    return;
  }
  const nb::object keys = try_attribute(mapping, "keys"_id);
  if (!keys) raise_error(PyExc_TypeError, cat("'", class_of(mapping)->tp_name, "' object is not a mapping"));
  for (const nb::object& key : collect(call(keys, {}))) store(key, get_item(mapping, key));
}

std::vector<nb::object> Interpreter::unpack(nb::handle iterable, int before, int after) {
  std::vector<nb::object> items;
  if (!special(iterable, "__iter__"_id) && !special(iterable, "__getitem__"_id)) {
    raise_error(PyExc_TypeError, cat("cannot unpack non-iterable ", class_of(iterable)->tp_name, " object"));
  }
  const nb::object iterator = get_iterator(iterable);
  while (nb::object item = next(iterator)) {
    if (after < 0 && std::ssize(items) == before)
      raise_error(PyExc_ValueError, cat("too many values to unpack (expected ", before, ")"));
    items.push_back(std::move(item));
  }
  const int needed = before + std::max(after, 0);
  if (std::ssize(items) < needed) {
    raise_error(PyExc_ValueError, cat("not enough values to unpack (expected ", after < 0 ? "" : "at least ", needed,
                                      ", got ", items.size(), ")"));
  }
  if (after < 0) return items;
  nb::object starred = checked(PySequence_List(tuple_of({items.begin() + before, items.end() - after}).ptr()));
  items.insert(items.erase(items.begin() + before, items.end() - after), std::move(starred));
  return items;
}

void Interpreter::raise(nb::handle exception, nb::handle cause) {
  if (!exception) {
    const nb::object handled = handled_exception();
    if (handled.is_none()) raise_error(PyExc_RuntimeError, "No active exception to reraise");
    reraise(handled);
  }
  const auto instance_of = [&](nb::handle object, const char* complaint) {
    nb::object instance = PyExceptionClass_Check(object.ptr()) ? call(object, {}) : nb::borrow(object);
    if (!PyExceptionInstance_Check(instance.ptr())) raise_error(PyExc_TypeError, complaint);
    return instance;
  };
  const nb::object error = instance_of(exception, "exceptions must derive from BaseException");
  if (cause) {
    const nb::object reason =
        cause.is_none() ? nb::none() : instance_of(cause, "exception causes must derive from BaseException");
    ledger.store_field(error, _PyType_Lookup(as_type(PyExc_BaseException), "__cause__"_id.ptr()), reason);
  }
  PyErr_SetObject(error.type().ptr(), error.ptr());
  throw nb::python_error();
}

nb::object Interpreter::match_keys(nb::handle subject, nb::handle keys) {
  const nb::object missing = as_handle(&PyBaseObject_Type)();
  std::vector<nb::object> values;
  nb::set seen;
  for (PyObject* key : elements(keys)) {
    prepare_key(seen, key);
    if (seen.contains(nb::handle(key)))
      raise_error(PyExc_ValueError, cat("mapping pattern checks duplicate key (", describe(key), ")"));
    seen.add(nb::handle(key));
    values.push_back(call(get_attribute(subject, "get"_id), arguments_of(key, missing)));
    if (values.back().is(missing)) return nb::none();
  }
  return tuple_of(values);
}

nb::object Interpreter::match_class(nb::handle subject, nb::handle type, nb::handle names, int positional_count) {
  if (!PyType_Check(type.ptr())) raise_error(PyExc_TypeError, "called match pattern must be a class");
  if (!is_instance(subject, type)) return nb::none();
  std::vector<nb::object> values;
  std::vector<nb::object> attributes;
  if (positional_count > 0) {
    const nb::object declared = try_attribute(type, "__match_args__"_id);
    const bool matches_self = !declared && PyType_HasFeature(as_type(type), _Py_TPFLAGS_MATCH_SELF) != 0;
    if (declared && !PyTuple_CheckExact(declared.ptr())) {
      raise_error(PyExc_TypeError, cat(as_type(type)->tp_name, ".__match_args__ must be a tuple (got ",
                                       class_of(declared)->tp_name, ")"));
    }
    if (declared) attributes = collect(declared);
    const size_t allowed = matches_self ? 1 : attributes.size();
    if (std::cmp_greater(positional_count, allowed)) {
      raise_error(PyExc_TypeError, cat(as_type(type)->tp_name, "() accepts ", allowed, " positional sub-pattern",
                                       allowed == 1 ? "" : "s", " (", positional_count, " given)"));
    }
    attributes.resize(matches_self ? 0 : positional_count);
    if (matches_self) values.push_back(nb::borrow(subject));
  }
  for (PyObject* name : elements(names)) attributes.push_back(nb::borrow(name));
  for (const nb::object& name : attributes) {
    if (!PyUnicode_Check(name.ptr())) raise_error(PyExc_TypeError, "__match_args__ elements must be strings");
    if (std::ranges::count_if(attributes, [&](const nb::object& other) { return other.equal(name); }) > 1) {
      raise_error(PyExc_TypeError,
                  cat(as_type(type)->tp_name, "() got multiple sub-patterns for attribute '", text_of(name), "'"));
    }
    values.push_back(try_attribute(subject, name));
    if (!values.back()) return nb::none();
  }
  return tuple_of(values);
}

}  // namespace fulmen::interpreter
