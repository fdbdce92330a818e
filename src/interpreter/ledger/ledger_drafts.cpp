// What the program sees of objects that it has written to, or that other threads may be changing.
#include "interpreter/interpreter.h"
#include "interpreter/threads.h"

namespace fulmen::interpreter {
namespace {

nb::handle find_in(nb::handle dict_or_set, nb::handle key) {
  if (PyDict_Check(dict_or_set.ptr())) return dict_find(dict_or_set, key);
  return checked_status(PySet_Contains(dict_or_set.ptr(), key.ptr())) != 0 ? Py_True : nullptr;
}

using Substitutes = std::unordered_map<PyObject*, nb::object>;

nb::object with_drafts(const Ledger& ledger, nb::handle object, Substitutes& done) {
  const bool is_tuple = PyTuple_CheckExact(object.ptr());
  if (!is_tuple && !is_container(object)) return nb::borrow(object);
  const nb::handle seen = ledger.view(object);
  const auto [entry, is_new] = done.try_emplace(object.ptr(), nb::borrow(ledger.is_written(object) ? seen : object));
  nb::object& substitute = entry->second;
  if (!is_new) return substitute;
  check_stack();
  const nb::object contents = is_tuple ? nb::borrow(object) : container_contents(seen);
  std::vector<nb::object> items;
  for (PyObject* item : elements(contents)) items.push_back(with_drafts(ledger, item, done));
  if (std::ranges::equal(items, elements(contents), {}, &nb::object::ptr)) return substitute;
  if (is_tuple) return substitute = tuple_of(items);
  substitute = copy_container(seen);
  refill(substitute, elements(tuple_of(items)));
  return substitute;
}

}  // namespace

Ledger::Source& Ledger::draft(Source& source) {
  if (source.draft) return source;
  source.draft = copy_container(source.object);
  source.original_keys = container_keys(PyAnySet_Check(source.object.ptr()) ? source.object : source.draft);
  originals_[source.draft.ptr()] = source.object;
  return source;
}

nb::handle Ledger::original(nb::handle object) const {
  const auto found = originals_.find(object.ptr());
  return found == originals_.end() ? object : found->second;
}

nb::handle Ledger::view(nb::handle object) const {
  const auto found = sources_.find(object.ptr());
  if (found == sources_.end() || !found->second.draft) return object;
  const Source& source = found->second;
  // A copy of a set may list its elements in another order.
  const bool is_as_it_was = !source.written && PyAnySet_Check(object.ptr()) &&
                            is_interchangeable(container_keys(object), source.original_keys);
  return is_as_it_was ? object : nb::handle(source.draft);
}

bool Ledger::is_written(nb::handle object) const {
  const auto found = sources_.find(original(object).ptr());
  return found != sources_.end() && found->second.written;
}

nb::object Ledger::as_seen(nb::handle object) const {
  Substitutes done;
  return write_count_ == 0 ? nb::borrow(object) : with_drafts(*this, object, done);
}

void Ledger::refresh_drafts() {
  for (Place& place : places_) place.is_seen = place.is_stored;
  for (const Source* source : source_order_) {
    if (!source->draft || source->written) continue;
    const nb::object contents = container_contents(source->object);
    if (!is_interchangeable(contents, container_contents(source->draft))) refill(source->draft, elements(contents));
  }
}

Ledger::Place* Ledger::find_place(const Source& source, nb::handle key) {
  const nb::handle index = source.places ? dict_find(source.places, key) : nb::handle();
  return index ? &places_[nb::cast<size_t>(index)] : nullptr;
}

Ledger::Place& Ledger::place(Source& source, nb::handle key) {
  if (Place* known = find_place(source, key)) return *known;
  if (!source.places) source.places = nb::dict();
  dict_store(source.places, key, nb::int_(places_.size()));
  return places_.emplace_back();
}

// The guard is on what the program found first. Without other threads, a change is the work of a lazy initializer.
void Ledger::note_sighting(Place& place, nb::handle value) {
  if (place.is_seen && !is_interchangeable(place.value, value) && has_other_threads()) throw Raced();
  place.value = nb::borrow(value);
  place.is_seen = true;
}

// What the program finds at a key of a dict or set, or null.
nb::object Ledger::look_up(Source& source, nb::handle key, bool wants_value) {
  Place& at = place(source, key);
  ++at.uses;
  at.read_at = operations_;
  if (at.is_stored || source.rewritten) {
    ++draft_reads_;
    return nb::borrow(find_in(source.draft, key));
  }
  at.was_read = true;
  if (const nb::handle symbolic = stand_in(&source, key)) return nb::borrow(symbolic);
  nb::object value = recalled(source.object, key).value_or(nb::borrow(find_in(source.object, key)));
  if (source.keys_read && !at.is_seen && !value != !find_in(source.draft, key)) {
    if (has_other_threads() && !(value && PyModule_Check(value.ptr()))) throw Raced();
  } else if (wants_value || !value || at.is_seen) {
    note_sighting(at, value);
  }
  if (source.draft && PyDict_Check(source.draft.ptr()) && !value.is(dict_find(source.draft, key)))
    dict_store(source.draft, key, value);
  return value;
}

}  // namespace fulmen::interpreter
