// Guards everything that C code may look at inside an argument.
#include "base/error.h"
#include "interpreter/interpreter.h"

namespace fulmen::interpreter {

Findings Interpreter::inspect(nb::handle object, Depth depth) {
  Findings findings;
  std::unordered_set<PyObject*> seen;
  inspect(object, depth, findings, seen);
  return findings;
}

void Interpreter::inspect(nb::handle object, Depth depth, Findings& findings, std::unordered_set<PyObject*>& seen) {
  PyObject* raw = object.ptr();
  PyTypeObject* type = Py_TYPE(raw);
  if (is_atom(object)) {
    if (depth == Depth::kArgument && !ledger.fix_addresses(object))
      throw Unsupported("the id() or hash() of a new object is used in a tensor operation");
    return;
  }
  if (PyTraceBack_Check(raw)) throw WhollyUnsupported("the program looks at a traceback");
  if (is_symbolic(object)) return;  // It guards whatever is asked of it.
  if (tracer.array_type(object) != nullptr) {
    if (depth == Depth::kHash) throw Unsupported("the program hashes a value that NumPy computed");
    findings.tensor = true;
    return;
  }
  if (tracer.is_tensor(object)) {
    findings.tensor |= depth != Depth::kHash;  // A tensor is hashed by identity.
    return;
  }
  if (is_mutable_buffer(object))
    throw Unsupported(cat("the contents of a ", qualified_name(object.type()), " cannot be guarded"));
  if (is_singleton(object)) {
    findings.python |= depth == Depth::kCompare && is_python_class(type);
    return;
  }
  if (!PyTuple_CheckExact(raw) && !seen.insert(raw).second) return;
  check_stack();
  const auto visit = [&](nb::handle part) { inspect(part, depth, findings, seen); };

  if (is_python_class(type) && depth == Depth::kHash) {
    findings.python |= !has_type(special(object, "__eq__"_id), PyWrapperDescr_Type);
    const nb::object hash = special(object, "__hash__"_id);
    const size_t writes = ledger.write_count();
    if (PyFunction_Check(hash.ptr())) call_method(hash, object);
    if (ledger.write_count() != writes) throw Unsupported(cat(qualified_name(hash), " has side effects"));
  } else {
    findings.python |= is_python_class(type);
  }

  const auto visit_all = [&](const nb::object& parts) { std::ranges::for_each(elements(parts), visit); };
  if (PyTuple_Check(raw)) return visit_all(nb::borrow(object));
  if (is_container(object)) {
    ledger.read_contents(object);
    return visit_all(container_contents(ledger.view(object)));
  }
  if (PySlice_Check(raw)) {
    const auto* slice = reinterpret_cast<PySliceObject*>(raw);
    for (PyObject* part : {slice->start, slice->stop, slice->step}) visit(part);
    return;
  }
  if (has_type(object, PyDictProxy_Type)) return visit(mapping_behind(object));
  if (PyDictKeys_Check(raw) || PyDictValues_Check(raw) || PyDictItems_Check(raw)) {
    if (ledger.has_source(object)) throw Unsupported("the program reads a view of a dict that existed before the call");
    const nb::object items = checked(PySequence_Tuple(raw));
    return visit(items);
  }
  if (PyMethod_Check(raw)) {
    for (PyObject* part : {PyMethod_GET_FUNCTION(raw), PyMethod_GET_SELF(raw)}) {
      depth == Depth::kArgument ? ledger.pin(part) : ledger.keep_distinct(part);
    }
    return;
  }
  if (depth == Depth::kArgument) return ledger.pin(object);

  ledger.keep_distinct(object);
  if (PyWeakref_CheckRef(raw)) {
    static const nb::handle dereference = find_object("weakref", "ref.__call__");
    return visit(call(dereference, arguments_of(object)));
  }
  PyTypeObject* base = native_base(type);
  if (PyExceptionInstance_Check(raw)) {
    if (depth == Depth::kCompare) visit(ledger.field(object, _PyType_Lookup(base, "args"_id.ptr())));
  } else if (base->tp_richcompare != PyBaseObject_Type.tp_richcompare && base->tp_richcompare != nullptr) {
    // C compares it by state that the interpreter cannot see, apart from its attributes.
    if (const nb::object dict = base->tp_dictoffset != 0 ? ledger.instance_dict(object) : nb::object())
      return visit(dict);
    ledger.pin(object);
  }
  findings.python |= depth == Depth::kCompare && (PyIter_Check(raw) != 0 || PyCallable_Check(raw) != 0);
}

void Interpreter::prepare_key(nb::handle container, nb::handle key) {
  if (is_value(key) || !inspect(key, Depth::kHash).python) return;
  // Let the profile hook see the comparisons that the lookup makes.
  static const nb::handle dict_contains = find_object("builtins", "dict.__contains__");
  static const nb::handle set_contains = find_object("builtins", "set.__contains__");
  static const nb::handle frozenset_contains = find_object("builtins", "frozenset.__contains__");
  ledger.read_keys(container);
  const nb::handle of_set = PySet_Check(container.ptr()) ? set_contains : frozenset_contains;
  run_native(PyDict_Check(container.ptr()) ? dict_contains : of_set, arguments_of(ledger.view(container), key), true);
}

}  // namespace fulmen::interpreter
