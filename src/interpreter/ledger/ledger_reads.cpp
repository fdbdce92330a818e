#include "base/error.h"
#include "interpreter/ledger/ledger.h"

namespace fulmen::interpreter {
namespace {

bool has(nb::handle set, nb::handle key) { return set && checked_status(PySet_Contains(set.ptr(), key.ptr())) != 0; }

bool add_new(nb::object& set, nb::handle key) {
  if (has(set, key)) return false;
  if (!set) set = nb::set();
  checked_status(PySet_Add(set.ptr(), key.ptr()));
  return true;
}

bool has_keys(nb::handle container) { return PyDict_Check(container.ptr()) || PyAnySet_Check(container.ptr()); }

bool is_frozen(PyTypeObject* type) {
  return std::ranges::all_of(elements(type->tp_mro), [](PyObject* base) {
    return PyType_HasFeature(as_type(base), Py_TPFLAGS_IMMUTABLETYPE) != 0;
  });
}

nb::object interned(nb::handle name) {
  PyObject* copy = Py_NewRef(name.ptr());
  if (PyUnicode_CheckExact(copy)) PyUnicode_InternInPlace(&copy);
  return nb::steal(copy);
}

}  // namespace

// False if the prologue has no way to name the key.
bool Ledger::set_key(Step& step, const Source& source, nb::handle key) {
  if (is_address(key)) {
    // The next call may have another address, which makes no difference to a container that starts out empty.
    if (container_size(source.draft ? source.original_keys : source.object) == 0) return false;
    if (!fix_addresses(key)) throw Unsupported("the id() of a new object is looked up in an existing container");
  }
  if (is_new_class(key)) return false;
  if (is_value(key) || (is_constant(key) && !PyType_Check(key.ptr()))) {
    step.key = nb::borrow(key);
    return true;
  }
  if (!has_source(key) && !PyType_Check(key.ptr())) return false;
  step.index = anchor(key);
  return true;
}

nb::object Ledger::dict_item(nb::handle dict, nb::handle key) {
  Source* source = find(dict);
  if (source == nullptr) return nb::borrow(dict_find(dict, key));
  nb::object value = look_up(*source, key, true);
  if (source->contents_read || has(source->known_items, key)) return value;
  if (!value && (source->keys_read || has(source->known_members, key))) return value;
  Step step{.load = Load::kDictItem, .from = source->slot};
  if (!set_key(step, *source, key)) {
    read_contents(dict);
    return value;
  }
  add_new(source->known_items, key);
  if (!prologue_.steps_.empty() && step.key) {
    // `if key in d: d[key]` needs one step, not two.
    const Step& last = prologue_.steps_.back();
    if (last.load == Load::kContains && last.from == step.from && last.key.is(key)) {
      prologue_.steps_.pop_back();
      prologue_.lines_.pop_back();
    }
  }
  return track_item(step, key, value, *source);
}

bool Ledger::contains(nb::handle dict_or_set, nb::handle key) {
  PyObject* raw = dict_or_set.ptr();
  Source* source = find(dict_or_set);
  if (source == nullptr)
    return checked_status((PyDict_Check(raw) ? PyDict_Contains : PySet_Contains)(raw, key.ptr())) != 0;
  const bool found = look_up(*source, key, false).is_valid();
  if (source->keys_read || has(source->known_items, key)) return found;
  Step step{.load = Load::kContains, .from = source->slot};
  if (!set_key(step, *source, key)) {
    read_keys(dict_or_set);
  } else if (add_new(source->known_members, key)) {
    track(std::move(step), boolean(found), source);
  }
  return found;
}

nb::object Ledger::instance_dict(nb::handle object) {
  static const nb::handle local = find_object("_thread", "_local");
  if (PyObject_TypeCheck(object.ptr(), as_type(local))) {
    static const nb::handle get = find_object("_thread", "_local.__getattribute__");
    const Arguments arguments = arguments_of(object, "__dict__"_id);
    return has_source(object) ? query(get, arguments) : call_natively(get, arguments);
  }
  if (!has_instance_dict(Py_TYPE(object.ptr()))) return {};
  const Source* source = find(object);
  if (source == nullptr && tracer_.is_proxy(object)) {
    // The proxy's own dict is the tracer's business.
    const auto [entry, added] = proxy_attributes_.try_emplace(object.ptr(), nb::dict());
    if (added) kept_.push_back(nb::borrow(object));
    return entry->second;
  }
  nb::object dict = checked(PyObject_GenericGetDict(object.ptr(), nullptr));
  if (source != nullptr && first_read(object, "__dict__"_id)) {
    track({.load = Load::kInstanceDict, .from = source->slot}, dict, source);
  }
  return dict;
}

nb::handle Ledger::proxy_attributes(nb::handle proxy) const {
  const auto found = proxy_attributes_.find(proxy.ptr());
  return found == proxy_attributes_.end() ? nullptr : found->second.ptr();
}

nb::object Ledger::class_namespace(nb::handle type) {
  const nb::handle dict = type_dict(as_type(type));
  if (!is_new_class(type) && !is_frozen(as_type(type)) && first_read(type, as_handle(&PyDictProxy_Type))) {
    track({.load = Load::kTypeDict, .from = anchor(type)}, dict, nullptr);
  }
  return nb::borrow(dict);
}

nb::object Ledger::type_attribute(PyTypeObject* type, nb::handle name) {
  nb::object value = nb::borrow(_PyType_Lookup(type, name.ptr()));
  if (is_frozen(type)) return value;
  if (is_new_class(as_handle(type)) || has(written_class_attributes_, name)) {
    // The prologue cannot repeat this lookup as a whole, so guard it class by class.
    for (PyObject* base : elements(type->tp_mro)) {
      if (nb::object found = dict_item(class_namespace(base), name)) return found;
    }
    return {};
  }
  nb::object key = interned(name);
  if (first_read(as_handle(type), key)) {
    kept_.push_back(key);
    track({.load = Load::kTypeAttribute, .from = anchor(as_handle(type)), .key = std::move(key)}, value, nullptr);
  }
  return value;
}

nb::object Ledger::field(nb::handle object, nb::handle descriptor) {
  if (nb::handle(PyDescr_NAME(descriptor.ptr())).is("args"_id)) refuse_if_reworded(object);
  const bool existed = has_source(object) || (is_singleton(object) && !is_new_class(object) &&
                                              !(PyType_Check(object.ptr()) && is_frozen(as_type(object))) &&
                                              PyCFunction_Check(object.ptr()) == 0);
  // Only the interpreter reads cells and slots.
  const bool is_variable = PyCell_Check(object.ptr()) || is_python_class(PyDescr_TYPE(descriptor.ptr()));
  Source* source = find(object);
  Place* at = nullptr;
  if (source != nullptr) at = is_variable ? &place(*source, descriptor) : find_place(*source, descriptor);
  const auto get = [&] {
    nb::object value = recalled(object, descriptor).value_or(nb::object());
    if (!value) value = get_field(original(object), descriptor);
    if (at != nullptr) note_sighting(*at, value);
    return value;
  };
  if (at != nullptr) {
    ++at->uses;
    at->read_at = operations_;
    at->was_read |= !at->is_stored;
    draft_reads_ += at->is_stored ? 1 : 0;
    if (at->is_stored) return at->value ? at->value : try_field(original(object), descriptor, {});
  }
  if (const nb::handle symbolic = stand_in(source, descriptor)) return nb::borrow(symbolic);
  if (!existed || !first_read(object, descriptor)) return get();
  Step step{.load = Load::kField, .from = anchor(object), .key = nb::borrow(descriptor)};
  nb::object value;
  try {
    value = get();
  } catch (const nb::python_error&) {
    track(std::move(step), {}, nullptr);
    throw;
  }
  if (is_variable) return track_item(step, descriptor, value, *find(object));
  track(std::move(step), value, find(object));
  return value;
}

void Ledger::read_bases(nb::handle type) {
  if (is_python_class(as_type(type))) field(type, _PyType_Lookup(&PyType_Type, "__mro__"_id.ptr()));
}

void Ledger::read_length(nb::handle container) {
  Source* source = find(container);
  if (source == nullptr || !is_container(container)) return;
  draft_reads_ += source->written ? 1 : 0;
  source->size_read_at = operations_;
  if (std::exchange(source->length_read, true)) return;
  // After a blind store, the length also depends on whether the key was there.
  if (source->written && has_keys(container)) return read_keys(container);
  const Py_ssize_t size = container_size(draft(*source).original_keys);
  guard_length(*source, size);
  if (size == 0) source->keys_read = source->contents_read = true;
}

void Ledger::guard_length(const Source& source, Py_ssize_t size) {
  before_measuring(source.object);
  // A model has thousands of empty tables of hooks, each tested as soon as it is loaded.
  Step* last = prologue_.steps_.empty() ? nullptr : &prologue_.steps_.back();
  if (size == 0 && PyDict_Check(source.object.ptr()) && last != nullptr && last->check == Check::kType &&
      last->to == source.slot) {
    last->must_be_empty = true;
  } else {
    track({.load = Load::kLength, .from = source.slot}, nb::int_(size), &source);
  }
}

void Ledger::read_keys(nb::handle container) {
  Source* source = find(container);
  if (source == nullptr || !is_container(container)) return;
  draft_reads_ += source->written ? 1 : 0;
  source->size_read_at = operations_;
  if (source->keys_read) return;
  const nb::object keys = draft(*source).original_keys;
  const bool is_list = PyList_Check(container.ptr());
  source->keys_read = true;
  if (is_list || elements(keys).empty()) {
    if (!source->length_read || has_keys(container)) {
      guard_length(*source, std::ssize(elements(keys)));
    }
    uint32_t index = 0;
    for (PyObject* item : elements(keys)) {
      if (!has(source->known_items, nb::int_(index))) {
        track({.load = Load::kItem, .from = source->slot, .index = index}, item, source);
      }
      ++index;
    }
  } else {
    track({.load = Load::kKeys, .from = source->slot}, keys, source);
  }
  source->length_read = true;
}

void Ledger::read_contents(nb::handle container) {
  Source* source = find(container);
  read_keys(container);
  if (source == nullptr || source->contents_read) return;
  if (PyDict_Check(container.ptr())) {
    if (source->stand_ins) tracer_.pinned(std::exchange(source->stand_ins, {}));  // C code sees the real numbers.
    const nb::object keys = container_keys(source->draft);
    for (PyObject* key : elements(keys)) {
      const nb::object value = look_up(*source, key, true);
      if (!add_new(source->known_items, key)) continue;
      Step step{.load = Load::kDictItem, .from = source->slot};
      if (!set_key(step, *source, key)) throw Unsupported("a dict has a key that the prologue cannot name");
      track(std::move(step), value, source);
    }
  }
  source->contents_read = true;
}

void Ledger::read_element(nb::handle list, Py_ssize_t index) {
  Source* source = find(list);
  if (source == nullptr) return;
  if (source->keys_read || source->taken[0] + source->taken[1] > 0) return read_keys(list);
  draft_reads_ += source->written ? 1 : 0;
  // Otherwise its original elements are still in their places.
  const auto original = elements(draft(*source).original_keys);
  const Py_ssize_t size = PyList_GET_SIZE(source->draft.ptr());
  if (index < 0 && size + index >= std::ssize(original)) return;
  if (index < 0 || index >= std::ssize(original)) read_length(list);
  if (index < 0) index += size;
  if (index < 0 || index >= std::ssize(original) || !add_new(source->known_items, nb::int_(index))) return;
  track({.load = Load::kItem, .from = source->slot, .index = static_cast<uint32_t>(index)}, original[index], source);
}

bool Ledger::can_query(const Arguments& arguments) const {
  const auto is_nameable = [&](nb::handle value) {
    return has_source(value) || (is_constant(value) && !is_new_class(value) && !is_address(value));
  };
  if (arguments.keywords) {
    for (const auto [name, value] : nb::borrow<nb::dict>(arguments.keywords)) {
      if (!is_nameable(value)) return false;
    }
  }
  return std::ranges::all_of(arguments.positional, is_nameable);
}

nb::object Ledger::query(nb::handle callable, const Arguments& arguments) {
  if (!can_query(arguments)) {
    throw Unsupported(
        cat(qualified_name(callable), " reads outside state and is given an object made during the call"));
  }
  std::vector<nb::object> values = arguments.positional;
  Query query;
  if (arguments.has_keywords()) {
    query.keyword_names = container_keys(arguments.keywords);
    for (const auto [name, value] : nb::borrow<nb::dict>(arguments.keywords)) values.push_back(nb::borrow(value));
  }
  const nb::object signature = tuple_of(values);
  const auto same = [](PyObject* a, PyObject* b) { return a == b || (is_value(a) && same_value(a, b)); };
  auto& asked = queries_[callable.ptr()];
  for (const auto& [earlier, names] : asked) {
    const bool same_names =
        names && query.keyword_names ? names.equal(query.keyword_names) : names.is(query.keyword_names);
    if (!same_names || !std::ranges::equal(elements(earlier), elements(signature), same)) continue;
    nb::object result = call_natively(callable, arguments);
    if (is_constant(result) || has_source(result)) return result;
  }
  asked.emplace_back(signature, query.keyword_names);
  kept_.push_back(nb::borrow(callable));

  values.insert(values.begin(), nb::borrow(callable));
  for (const nb::object& value : values) {
    const bool by_slot = has_source(value) || PyType_Check(value.ptr());
    query.operands.push_back(by_slot ? Operand{.slot = anchor(value)} : Operand{.constant = value});
  }
  prologue_.queries_.push_back(std::move(query));
  const Step step{.load = Load::kQuery, .index = static_cast<uint32_t>(prologue_.queries_.size() - 1)};
  nb::object result;
  try {
    result = call_natively(callable, arguments);
  } catch (const nb::python_error&) {
    track(step, {}, nullptr);
    throw;
  }
  track(step, result, nullptr);
  return result;
}

}  // namespace fulmen::interpreter
