// What a tracing takes over from the piece before it, and from the stages of its own piece that have run.
#include "interpreter/capture.h"
#include "interpreter/ledger/ledger.h"

namespace fulmen::interpreter {

nb::object Ledger::add_unread(nb::handle values, std::vector<std::string> names) {
  argument_names_ = std::move(names);
  is_resumed_ = true;
  std::vector<nb::object> placeholders;
  for (PyObject* value : elements(values)) {
    const nb::object& placeholder = placeholders.emplace_back(as_handle(&PyBaseObject_Type)());
    unread_[placeholder.ptr()] = {placeholder, value, static_cast<uint32_t>(placeholders.size() - 1)};
  }
  return tuple_of(placeholders);
}

void Ledger::read_unread(nb::object& value) {
  Unread& unread = unread_.at(value.ptr());
  if (!unread.seen) {
    Source values{.slot = kArgsSlot};
    const Step step{.load = Load::kItem,
                    .from = kArgsSlot,
                    .index = unread.index,
                    .key = nb::str(argument_names_[unread.index].c_str())};
    unread.seen = track_item(step, nb::int_(unread.index), unread.value, values);
  }
  value = unread.seen;
}

Slot Ledger::pass_on(nb::handle placeholder) {
  const Unread& unread = unread_.at(placeholder.ptr());
  const Slot slot = new_slot();
  emit({.load = Load::kItem, .from = kArgsSlot, .to = slot, .index = unread.index});
  loaded_.emplace_back(slot, nb::borrow(unread.value));
  return slot;
}

void Ledger::add_outcome(nb::handle object, Slot slot) { track({.from = slot}, object, nullptr); }

void Ledger::recall(const Prologue& prologue, const Slots& slots) {
  for (const Step& step : prologue.steps_) {
    if (!Prologue::finds_by_name(step)) continue;
    const nb::handle owner = slots[step.from];
    const nb::handle key = step.key ? step.key : slots[step.index];
    // An import has added it since.
    if (step.check == Check::kAbsent && step.load == Load::kDictItem) {
      if (const nb::handle now = dict_find(owner, key); now && PyModule_Check(now.ptr())) continue;
    }
    nb::object& places = recalled_[owner.ptr()];
    if (!places) places = nb::dict();
    const nb::handle found = Prologue::found_by(step, slots);
    dict_store(places, key, found ? nb::make_tuple(found) : nb::tuple());
    kept_.push_back(nb::borrow(owner));
  }
}

std::optional<nb::object> Ledger::recalled(nb::handle owner, nb::handle key) const {
  const auto places = recalled_.find(owner.ptr());
  const nb::handle found = places == recalled_.end() ? nb::handle() : dict_find(places->second, key);
  if (!found) return std::nullopt;
  return nb::borrow(elements(found).empty() ? nullptr : elements(found)[0]);
}

}  // namespace fulmen::interpreter
