#include "base/error.h"
#include "interpreter/ledger/ledger.h"
#include "interpreter/refusal.h"

namespace fulmen::interpreter {
namespace {

void set_class_attribute(nb::handle type, nb::handle name, nb::handle value) {
  checked_status(PyType_Type.tp_setattro(type.ptr(), name.ptr(), value.ptr()));
}

nb::handle method_of(nb::handle container, nb::handle name) {
  PyObject* raw = container.ptr();
  PyTypeObject* base = PyList_Check(raw) ? &PyList_Type : (PySet_Check(raw) ? &PySet_Type : deque_type());
  return _PyType_Lookup(base, name.ptr());
}

void remember(nb::object& set, nb::handle key) {
  if (!set) set = nb::set();
  checked_status(PySet_Add(set.ptr(), key.ptr()));
}

}  // namespace

void Ledger::note_write(Source& source) {
  ++write_count_;
  if (source.written) return;
  if (is_container(source.object)) draft(source);
  source.written = source.distinct = identities_changed_ = true;
  if (PyObject_TypeCheck(source.object.ptr(), deque_type()))
    field(source.object, method_of(source.object, "maxlen"_id));
}

Effect& Ledger::add_effect(Effect effect) {
  effect.operations = operations_;
  return effects_.emplace_back(std::move(effect));
}

Effect& Ledger::add_call(nb::handle callable, Arguments arguments, nb::handle result) {
  return add_effect({Effect::Kind::kCall, nb::borrow(callable), std::move(arguments), nb::borrow(result)});
}

void Ledger::note_sum(nb::handle summand, nb::handle sum, bool is_only_stored) {
  last_sum_ = {nb::borrow(summand), nb::borrow(sum), is_only_stored};
}

// Records the effect that puts `value` at its `place`, a key or a field.
void Ledger::store_at(Source& source, Effect effect, nb::handle value) {
  using enum Effect::Kind;
  Place& at = place(source, effect.place);
  const nb::handle symbolic = stand_in(&source, effect.place);
  const auto [summand, sum, is_only_stored] = std::exchange(last_sum_, {});
  if (value && value.is(sum) && summand.is(symbolic ? symbolic : at.value)) {
    effect.summand = summand;
    at.uses -= is_only_stored ? 1 : 0;
  }
  source.size_is_contested |= source.length_read && !at.value != !value && !PyList_Check(source.object.ptr());
  drop_stand_in(source, effect.place);
  at.value = nb::borrow(value);
  at.is_seen = at.is_stored = true;
  effect.owner = source.object;
  // Other stores do not count anything, as a cache or a flag does not.
  const bool is_number = value && (PyLong_CheckExact(value.ptr()) || PyFloat_CheckExact(value.ptr()) ||
                                   tracer_.number_type(value) != nullptr);
  const bool follows_read = is_number && at.read_at == operations_;
  if (follows_read || (source.size_is_contested && source.size_read_at == operations_)) note_ticket(effect, 1);

  // A value that nothing saw before it was replaced need not be built.
  if (at.last_store > std::max(last_deferred_, source.last_rewrite) && effects_[at.last_store - 1].kind == kStore) {
    Effect& earlier = effects_[at.last_store - 1];
    earlier.arguments[1] = value ? nb::borrow(value) : nb::none();
    earlier.operations = operations_;
    if (!effect.summand) earlier.summand.reset();
    if (value) return;
  }
  add_effect(std::move(effect));
  at.last_store = effects_.size();
}

void Ledger::store_item(nb::handle dict, nb::handle key, nb::handle value) {
  Source* source = find(dict);
  if (source == nullptr) return dict_store(dict, key, value);
  if (!value && !contains(dict, key)) return dict_store(nb::dict(), key, value);  // Raises KeyError.
  if (source->length_read) contains(dict, key);  // The length is no longer guarded unless this is too.
  note_write(*source);
  dict_store(source->draft, key, value);
  remember(source->known_items, key);
  store_at(*source,
           {.kind = value ? Effect::Kind::kStore : Effect::Kind::kDelete,
            .target = source->object,
            .arguments = value ? arguments_of(key, value) : arguments_of(key),
            .place = nb::borrow(key)},
           value);
}

void Ledger::store_member(nb::handle set, nb::handle key, bool is_member) {
  const nb::handle method = method_of(set, is_member ? "add"_id : "discard"_id);
  Source* source = find(set);
  if (source != nullptr) {
    if (source->length_read) contains(set, key);
    note_write(*source);
  }
  method(view(set), key);
  if (source == nullptr) return;
  remember(source->known_items, key);
  store_at(*source,
           {.kind = Effect::Kind::kCall,
            .target = nb::borrow(method),
            .arguments = arguments_of(source->object, key),
            .place = nb::borrow(key)},
           is_member ? Py_True : nullptr);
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
  Effect effect{.kind = Effect::Kind::kStoreField,
                .target = source->object,
                .arguments = arguments_of(descriptor, value),
                .place = nb::borrow(descriptor)};
  if (!value) {
    field(object, descriptor);
    effect.kind = Effect::Kind::kCall;
    effect.target = nb::getattr(descriptor.type(), "__delete__"_id);
    effect.arguments = arguments_of(descriptor, source->object);
  }
  const nb::object stored = value ? try_field(source->object, descriptor, value) : nb::object();
  first_read(object, descriptor);
  note_write(*source);
  store_at(*source, std::move(effect), stored);
}

void Ledger::store_class_attribute(nb::handle type, nb::handle name, nb::handle value) {
  const nb::object dict = class_namespace(type);
  Source* source = find(dict);
  if (source == nullptr) return set_class_attribute(type, name, value);
  if ((!value || source->length_read) && !contains(dict, name) && !value) {
    raise_error(PyExc_AttributeError,
                cat("type object '", as_type(type)->tp_name, "' has no attribute '", text_of(name), "'"));
  }
  note_write(*source);
  dict_store(source->draft, name, value);
  remember(source->known_items, name);
  written_class_attributes_.add(name);
  place(*source, name).read_at = operations_;  // Reads of a class do not come through its places.
  store_at(*source,
           {.kind = Effect::Kind::kCall,
            .target = nb::getattr(as_handle(&PyType_Type), value ? "__setattr__"_id : "__delattr__"_id),
            .arguments = value ? arguments_of(type, name, value) : arguments_of(type, name),
            .place = nb::borrow(name)},
           value);
}

bool Ledger::store_element(nb::handle list, Py_ssize_t index, nb::handle value) {
  Source* source = find(list);
  if (source == nullptr || source->rewritten || source->taken[0] + source->taken[1] > 0) return false;
  const Py_ssize_t original_size = Py_SIZE(draft(*source).original_keys.ptr());
  const Py_ssize_t position = index < 0 ? index + Py_SIZE(source->draft.ptr()) : index;
  if (position < 0 || position >= Py_SIZE(source->draft.ptr())) return false;
  const nb::int_ key(position);
  const bool was_read =
      source->keys_read || (source->known_items && PySequence_Contains(source->known_items.ptr(), key.ptr()) == 1);
  if (index < 0 || position >= original_size) {
    read_length(list);
  } else if (!was_read) {
    emit({.load = Load::kItem, .from = source->slot, .index = static_cast<uint32_t>(position)});
  }
  note_write(*source);
  remember(source->known_items, key);
  const nb::handle method = method_of(list, "__setitem__"_id);
  method(source->draft, key, value);
  Place& at = place(*source, key);
  at.was_read |= was_read && !at.is_stored && position < original_size;
  at.uses += 1;
  at.read_at = operations_;
  store_at(*source,
           {.kind = Effect::Kind::kCall,
            .target = nb::borrow(method),
            .arguments = arguments_of(source->object, nb::int_(index), value),
            .place = key},
           value);
  return true;
}

void Ledger::append(nb::handle list_or_deque, nb::handle value, bool at_front) {
  Source* source = find(list_or_deque);
  if (source == nullptr && PyList_Check(list_or_deque.ptr()))
    return void(checked_status(PyList_Append(list_or_deque.ptr(), value.ptr())));
  const nb::handle method = method_of(list_or_deque, at_front ? "appendleft"_id : "append"_id);
  if (source != nullptr) {
    note_write(*source);
    source->extended[at_front ? 1 : 0] = true;
    Effect& effect = add_call(method, arguments_of(source->object, value));
    if (source->size_is_contested |= source->length_read) effect.owner = source->object;
    if (effect.owner && source->size_read_at == operations_) note_ticket(effect);
  }
  method(view(list_or_deque), value);
}

nb::object Ledger::take(nb::handle list_or_deque, bool from_front) {
  Source* source = find(list_or_deque);
  if (source == nullptr || source->rewritten || source->places) return {};
  const size_t end = from_front ? 1 : 0;
  const bool is_list = PyList_Check(list_or_deque.ptr());
  const auto original = elements(draft(*source).original_keys);
  const int taken = source->taken[end];
  if (taken >= std::ssize(original) || source->taken[1 - end] > 0 || source->extended[end]) return {};
  // In a full deque, an element that was added has pushed out one at the other end.
  if (source->extended[1 - end] && !is_list && !field(source->object, method_of(list_or_deque, "maxlen"_id)).is_none())
    return {};
  const int index = from_front ? taken : -1 - taken;
  const nb::handle element = original[from_front ? index : std::ssize(original) + index];
  const Step step{.load = Load::kElement, .from = source->slot, .index = static_cast<uint32_t>(index)};
  nb::object seen = source->keys_read ? nb::object() : track_varying(step, element, source);
  if (!seen) track(step, seen = nb::borrow(element), source);
  note_write(*source);
  ++source->taken[end];
  const nb::int_ position(from_front ? 0 : -1);
  method_of(list_or_deque, "__delitem__"_id)(source->draft, position);
  add_effect({.kind = Effect::Kind::kTake,
              .target = source->object,
              .arguments = arguments_of(position),
              .owner = source->object});
  note_ticket(effects_.back());
  return seen;
}

void Ledger::begin_rewrite(nb::handle container) {
  Source* source = find(container);
  if (source == nullptr) return;
  read_contents(container);
  note_write(*source);
  source->rewritten = true;
}

void Ledger::end_rewrite(nb::handle container) {
  Source* source = find(container);
  if (source == nullptr) return;
  Arguments contents;
  for (const nb::handle item : container_contents(source->draft)) contents.positional.push_back(nb::borrow(item));
  if (source->last_rewrite > last_deferred_) effects_[source->last_rewrite - 1] = {Effect::Kind::kCancelled};
  add_effect({.kind = Effect::Kind::kRefill,
              .target = source->object,
              .arguments = std::move(contents),
              .owner = source->object});
  note_ticket(effects_.back());
  source->last_rewrite = effects_.size();
}

void Ledger::defer(nb::handle callable, Arguments arguments, bool is_output) {
  add_call(callable, std::move(arguments)).kind = is_output ? Effect::Kind::kOutput : Effect::Kind::kCall;
  last_deferred_ = effects_.size();
  ++write_count_;
}

bool Ledger::has_stored(nb::handle dict, nb::handle key) {
  const Source* source = find(dict);
  const Place* at = source != nullptr ? find_place(*source, key) : nullptr;
  return at != nullptr && at->is_stored;
}

bool Ledger::is_contested(const Effect& effect) {
  if (!effect.owner || !effect.place) return effect.owner.is_valid();
  const Source& source = *find(effect.owner);
  const Place& at = *find_place(source, effect.place);
  return source.size_is_contested || (at.was_read && at.uses > 0) ||
         (effect.kind == Effect::Kind::kCall && PyType_Check(effect.arguments.positional[0].ptr()));
}

void Ledger::note_ticket(const Effect& effect, size_t effects_to_come) {
  if (!may_draw_tickets()) return;
  Effect outline{.kind = effect.kind, .owner = effect.owner, .place = effect.place};
  if (effect.place) outline.arguments = arguments_of(effect.arguments.positional[0]);
  tickets_.emplace_back(std::move(outline), Ticket{operations_, effects_.size() + effects_to_come});
}

std::optional<Ticket> Ledger::first_ticket() {
  const auto found = std::ranges::find_if(tickets_, [&](const auto& entry) { return is_contested(entry.first); });
  return found == tickets_.end() ? std::nullopt : std::optional(found->second);
}

bool Ledger::is_contested(Source& source, const Step& step) {
  if (step.load == Load::kElement || source.rewritten)
    return step.load != Load::kSlot && step.load != Load::kInstanceDict;
  if (step.load == Load::kLength || step.load == Load::kKeys) return source.size_is_contested;
  nb::object key = step.load == Load::kItem ? nb::int_(step.index) : step.key;
  if (step.load == Load::kDictItem || step.load == Load::kContains) {
    if (!key) key = (*std::ranges::find(source_order_, step.index, &Source::slot))->object;
  }
  const Place* at = key ? find_place(source, key) : nullptr;
  return at != nullptr && at->is_stored && at->was_read && at->uses > 0;
}

Prologue Ledger::contested_guards() {
  std::unordered_map<Slot, Source*> written;
  for (Source* source : source_order_) {
    if (source->written) written[source->slot] = source;
  }
  Prologue guards;
  const auto consider = [&](const Step& step) {
    const auto source = written.find(step.from);
    const bool is_wanted = step.load == Load::kTypeAttribute
                               ? written_class_attributes_.contains(step.key)
                               : source != written.end() && is_contested(*source->second, step);
    if (is_wanted) guards.steps_.push_back(step);
  };
  for (const std::vector<Step>* steps : {&taken_steps_, &prologue_.steps_}) {
    for (const Step& step : written.empty() ? std::span<const Step>() : *steps) {
      consider(step);
      if (step.must_be_empty)
        consider({.load = Load::kLength, .check = Check::kValue, .from = step.to, .expected = nb::int_(0)});
    }
  }
  return guards;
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
    if (is_resumed_ && has_source(token)) throw QuietlyUnsupported();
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
