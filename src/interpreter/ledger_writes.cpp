#include "base/error.h"
#include "interpreter/ledger.h"

namespace fulmen::interpreter {
namespace {

void set_field(nb::handle object, nb::handle descriptor, nb::handle value) {
  checked_status(Py_TYPE(descriptor.ptr())->tp_descr_set(descriptor.ptr(), object.ptr(), value.ptr()));
}

void set_class_attribute(nb::handle type, nb::handle name, nb::handle value) {
  checked_status(PyType_Type.tp_setattro(type.ptr(), name.ptr(), value.ptr()));
}

// Leaves in place what other threads have appended since.
void remove_last(nb::handle list, nb::handle value) {
  Py_ssize_t index = PyList_GET_SIZE(list.ptr()) - 1;
  while (index >= 0 && !value.is(PyList_GET_ITEM(list.ptr(), index))) --index;
  if (index >= 0) checked_status(PyList_SetSlice(list.ptr(), index, index + 1, nullptr));
}

void remember(nb::object& set, nb::handle key) {
  if (!set) set = nb::set();
  checked_status(PySet_Add(set.ptr(), key.ptr()));
}

}  // namespace

void Ledger::note_write(Source& source) {
  ++write_count_;
  if (source.written) return;
  if (is_container(source.object)) source.original_keys = container_keys(source.object);
  source.written = source.distinct = identities_changed_ = true;
}

void Ledger::save_copy(Source& source) {
  if (std::exchange(source.restorable, true)) return;
  undo_.emplace_back([container = source.object, contents = container_contents(source.object)] {
    refill(container, elements(contents));
  });
}

void Ledger::add_call(nb::handle callable, Arguments arguments, nb::handle result) {
  effects_.push_back({Effect::Kind::kCall, nb::borrow(callable), std::move(arguments), nb::borrow(result)});
}

void Ledger::store_item(nb::handle dict, nb::handle key, nb::handle value) {
  Source* source = find(dict);
  if (source == nullptr) return dict_store(dict, key, value);
  if (!value && !contains(dict, key)) return dict_store(dict, key, value);  // Raises KeyError.
  const nb::object old = nb::borrow(dict_find(dict, key));
  if (source->length_read) contains(dict, key);  // The length is no longer guarded unless this is too.
  note_write(*source);
  if (!value) save_copy(*source);
  dict_store(dict, key, value);
  if (!source->restorable) {
    undo_.emplace_back([dict = source->object, key = nb::borrow(key), old] { dict_store(dict, key, old); });
  }
  remember(source->known_items, key);
  drop_stand_in(*source, key);

  // A value that nothing saw before it was replaced need not be built.
  if (!source->last_stores) source->last_stores = nb::dict();
  if (const nb::handle last = dict_find(source->last_stores, key)) {
    const auto index = nb::cast<size_t>(last);
    if (index >= last_deferred_ && effects_[index].kind == Effect::Kind::kStore) {
      effects_[index].arguments[1] = value ? nb::borrow(value) : nb::none();
      if (value) return;
    }
  }
  dict_store(source->last_stores, key, nb::int_(effects_.size()));
  effects_.push_back({value ? Effect::Kind::kStore : Effect::Kind::kDelete, source->object,
                      value ? arguments_of(key, value) : arguments_of(key)});
}

void Ledger::store_field(nb::handle object, nb::handle descriptor, nb::handle value) {
  Source* source = find(object);
  if (source == nullptr) return set_field(object, descriptor, value);
  const nb::handle name = PyDescr_NAME(descriptor.ptr());
  const bool is_plain = has_type(descriptor, PyMemberDescr_Type) || PyCell_Check(object.ptr()) ||
                        PyFunction_Check(object.ptr()) || PyExceptionInstance_Check(object.ptr());
  if (!is_plain || name.equal("__dict__"_id) || name.equal("__class__"_id)) {
    throw Unsupported(cat("the program assigns to ", text_of(name), " of an existing ", qualified_name(object.type())));
  }
  if (!value) field(object, descriptor);
  const nb::object old = nb::steal(Py_TYPE(descriptor.ptr())->tp_descr_get(descriptor.ptr(), object.ptr(), nullptr));
  if (!old) PyErr_Clear();
  set_field(object, descriptor, value);
  first_read(object, descriptor);
  drop_stand_in(*source, descriptor);
  note_write(*source);
  undo_.emplace_back(
      [object = source->object, descriptor = nb::borrow(descriptor), old] { set_field(object, descriptor, old); });
  const nb::object method = nb::getattr(descriptor.type(), value ? "__set__"_id : "__delete__"_id);
  add_call(method, value ? arguments_of(descriptor, object, value) : arguments_of(descriptor, object));
}

void Ledger::store_class_attribute(nb::handle type, nb::handle name, nb::handle value) {
  const nb::object dict = class_namespace(type);
  Source* source = find(dict);
  if (source == nullptr) return set_class_attribute(type, name, value);
  if (!value || source->length_read) contains(dict, name);
  const nb::object old = nb::borrow(dict_find(dict, name));
  note_write(*source);
  set_class_attribute(type, name, value);
  undo_.emplace_back([type = nb::borrow(type), name = nb::borrow(name), old] { set_class_attribute(type, name, old); });
  remember(source->known_items, name);
  written_class_attributes_.add(name);
  const nb::object method = nb::getattr(as_handle(&PyType_Type), value ? "__setattr__"_id : "__delattr__"_id);
  add_call(method, value ? arguments_of(type, name, value) : arguments_of(type, name));
}

void Ledger::append(nb::handle list, nb::handle value) {
  if (Source* source = find(list)) {
    static const nb::handle method = find_object("builtins", "list.append");
    note_write(*source);
    if (!source->restorable)
      undo_.emplace_back([list = source->object, value = nb::borrow(value)] { remove_last(list, value); });
    add_call(method, arguments_of(list, value));
  }
  checked_status(PyList_Append(list.ptr(), value.ptr()));
}

void Ledger::begin_rewrite(nb::handle container) {
  Source* source = find(container);
  if (source == nullptr) return;
  read_contents(container);
  source->last_stores.reset();
  note_write(*source);
  save_copy(*source);
}

void Ledger::end_rewrite(nb::handle container) {
  Source* source = find(container);
  if (source == nullptr) return;
  Arguments contents;
  for (const nb::handle item : container_contents(container)) contents.positional.push_back(nb::borrow(item));
  if (source->last_refill > last_deferred_) effects_[source->last_refill - 1] = {Effect::Kind::kCancelled};
  source->last_refill = effects_.size() + 1;
  effects_.push_back({Effect::Kind::kRefill, nb::borrow(container), std::move(contents)});
}

void Ledger::defer(nb::handle callable, Arguments arguments) {
  if (!is_constant(callable)) anchor(callable);
  add_call(callable, std::move(arguments));
  last_deferred_ = effects_.size();
  ++write_count_;
}

bool Ledger::has_stored(nb::handle dict, nb::handle key) {
  const Source* source = find(dict);
  return source != nullptr && source->last_stores && dict_find(source->last_stores, key);
}

nb::object Ledger::get_context_variable(nb::handle variable, Arguments arguments) {
  static const nb::handle get = find_object("contextvars", "ContextVar.get");
  if (has_source(variable) && context_writes_[variable.ptr()].empty()) {
    // The fallback is left out of the guard, since it may be an object made by the trace.
    static const nb::handle missing = find_object("contextvars", "Token.MISSING");
    nb::object value = query(get, arguments.size() == 1 ? arguments : arguments_of(variable, missing));
    return arguments.size() > 1 && value.is(missing) ? arguments[1] : value;
  }
  return call_natively(get, arguments);
}

nb::object Ledger::set_context_variable(nb::handle variable, nb::handle value) {
  static const nb::handle set = find_object("contextvars", "ContextVar.set");
  nb::object token = checked(PyContextVar_Set(variable.ptr(), value.ptr()));
  if (Source* source = find(variable)) note_write(*source);
  context_writes_[variable.ptr()].push_back(effects_.size());
  undo_.emplace_back([this, variable = nb::borrow(variable), token, index = effects_.size()] {
    if (effects_[index].kind != Effect::Kind::kCancelled)
      checked_status(PyContextVar_Reset(variable.ptr(), token.ptr()));
  });
  add_call(set, arguments_of(variable, value), token);
  return token;
}

void Ledger::reset_context_variable(nb::handle variable, nb::handle token) {
  std::vector<size_t>& writes = context_writes_[variable.ptr()];
  if (writes.empty() || !effects_[writes.back()].result.is(token)) {
    throw Unsupported("a context variable is reset with a token other than that of its latest `set` in this call");
  }
  checked_status(PyContextVar_Reset(variable.ptr(), token.ptr()));
  effects_[writes.back()].kind = Effect::Kind::kCancelled;
  writes.pop_back();
}

void Ledger::roll_back() {
  for (auto steps = std::exchange(undo_, {}); !steps.empty(); steps.pop_back()) steps.back()();
}

}  // namespace fulmen::interpreter
