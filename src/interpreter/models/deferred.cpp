// Calls that wait for the epilogue, such as `print`.
#include "interpreter/models/natives.h"

namespace fulmen::interpreter {
namespace {

// The epilogue builds the trace's objects in their final state, so a deferred call gets copies of them as they are now.
class Snapshot {
 public:
  explicit Snapshot(Interpreter& in) : in_(in) {}

  nb::object of(nb::handle object) {
    if (in_.tracer.is_tensor(object) || in_.tracer.array_type(object) != nullptr) return in_.tracer.snapshot(object);
    static const nb::handle logger = find_object("logging", "Logger");
    shows_existing_object |= in_.ledger.has_source(object) && !is_constant(object) && !nb::isinstance(object, logger);
    if (in_.ledger.has_source(object) || is_constant(object) || in_.is_symbolic(object)) return nb::borrow(object);
    if (const auto found = copies_.find(object.ptr()); found != copies_.end()) return found->second;
    check_stack();
    if (PyTuple_CheckExact(object.ptr())) return of_each(object);

    PyTypeObject* type = Py_TYPE(object.ptr());
    PyTypeObject* base = native_base(type);
    const bool is_mutable_container =
        base == &PyList_Type || base == &PyDict_Type || base == &PyODict_Type || base == &PySet_Type;
    const bool has_slots = _PyType_Lookup(type, "__slots__"_id.ptr()) != nullptr && !is_mutable_container;
    if (has_slots || (!is_mutable_container && base != &PyBaseObject_Type)) return nb::borrow(object);
    nb::object copy = copies_[object.ptr()] = as_handle(base).attr("__new__")(object.type());
    if (is_mutable_container) fill(copy, object);
    if (has_instance_dict(type)) fill(in_.ledger.instance_dict(copy), in_.ledger.instance_dict(object));
    return copy;
  }

  bool shows_existing_object = false;

 private:
  nb::object of_each(nb::handle tuple) {
    std::vector<nb::object> items;
    for (PyObject* item : elements(tuple)) items.push_back(of(item));
    return tuple_of(items);
  }

  void fill(nb::handle copy, nb::handle container) {
    in_.ledger.read_contents(container);
    const nb::object contents = of_each(container_contents(container));
    refill(copy, elements(contents));
  }

  Interpreter& in_;
  std::unordered_map<PyObject*, nb::object> copies_;
};

}  // namespace

std::vector<const Frame*> Interpreter::callers(size_t most) const {
  std::vector<const Frame*> frames;
  for (const Frame* frame = frame_; frame != nullptr && frames.size() < most; frame = frame->caller) {
    const nb::handle name = dict_find(frame->globals, "__name__"_id);
    const std::string module = name && PyUnicode_Check(name.ptr()) ? text_of(name) : "";
    if (module != "logging" && !module.starts_with("fulmen._lookasides")) frames.push_back(frame);
  }
  return frames;
}

nb::object Interpreter::relay_for(const Frame& frame) {
  nb::object& code = frame.code->instructions[std::max<size_t>(frame.next, 1) - 1].relay;
  if (!code) code = helpers().attr("relay_code")(frame.code_object, frame.line());
  return checked(PyFunction_New(code.ptr(), frame.globals.ptr()));
}

nb::object Interpreter::defer(nb::handle callable, Arguments arguments, const std::vector<const Frame*>& callers) {
  Snapshot snapshot(*this);
  for (nb::object& value : arguments.positional) value = snapshot.of(value);
  if (arguments.keywords) arguments.keywords = snapshot.of(arguments.keywords);
  nb::object outermost = nb::borrow(callable);
  if (!is_constant(callable)) ledger.anchor(callable);
  for (const Frame* frame : callers)
    arguments.positional.insert(arguments.positional.begin(), std::exchange(outermost, relay_for(*frame)));
  ledger.defer(outermost, std::move(arguments), !snapshot.shows_existing_object);
  return nb::none();
}

}  // namespace fulmen::interpreter
