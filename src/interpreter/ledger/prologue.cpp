#include "interpreter/ledger/prologue.h"

#include <algorithm>
#include <bit>
#include <span>
#include <unordered_map>
#include <utility>

#include "interpreter/objects.h"

namespace fulmen::interpreter {
namespace {

constexpr uint32_t kMostPatience = 256;

// A field or query that raises is guarded as absent.
nb::object unless_raised(PyObject* result) {
  if (result != nullptr) return nb::steal(result);
  if (PyErr_ExceptionMatches(PyExc_Exception) == 0) throw nb::python_error();
  PyErr_Clear();
  return {};
}

nb::object ask(const Query& query, const Slots& slots) {
  std::vector<PyObject*> values;
  values.reserve(query.operands.size());
  for (const Operand& operand : query.operands) {
    values.push_back(operand.constant ? operand.constant.ptr() : slots[operand.slot].ptr());
  }
  const size_t keywords = query.keyword_names ? elements(query.keyword_names).size() : 0;
  return unless_raised(
      PyObject_Vectorcall(values[0], values.data() + 1, values.size() - 1 - keywords, query.keyword_names.ptr()));
}

// No two states of any dicts share a version. It is 0 on the Pythons that do not keep it up to date.
uint64_t version_of([[maybe_unused]] PyObject* dict) {
#if PY_VERSION_HEX < 0x030D0000
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
  return reinterpret_cast<PyDictObject*>(dict)->ma_version_tag;
#pragma GCC diagnostic pop
#else
  return 0;
#endif
}

bool looks_up_name(const Step& step, const Slots& slots) {
  return (step.load == Load::kDictItem || step.load == Load::kContains) && step.key &&
         PyUnicode_CheckExact(step.key.ptr()) && PyDict_Check(slots[step.from].ptr());
}

PyObject* find_name(const Step& step, PyObject* dict, uint32_t run) {
  const uint64_t version = version_of(dict);
  if (version == 0 || version != step.cached_version) {
    step.cached_item = dict_find(dict, step.key).ptr();
    step.cached_version = version;
    step.last_change = run;
  }
  if (step.load == Load::kContains) return step.cached_item != nullptr ? Py_True : Py_False;
  return step.cached_item;
}

bool has_fixed_class(PyObject* object) {
  return PyType_HasFeature(Py_TYPE(object), Py_TPFLAGS_IMMUTABLETYPE) != 0 && !PyModule_Check(object);
}

}  // namespace

nb::object Prologue::load(const Step& step, const Slots& slots) const {
  PyObject* from = step.from == kNoSlot ? nullptr : slots[step.from].ptr();
  const auto key = [&] { return step.key ? step.key.ptr() : slots[step.index].ptr(); };
  switch (step.load) {
    case Load::kSlot:
      return nb::borrow(from);
    case Load::kConstant:
      return step.key;
    case Load::kWeakConstant:
      return referent(step.key) == Py_None ? nb::object() : nb::borrow(referent(step.key));
    case Load::kDictItem:
      return nb::borrow(dict_find(from, key()));
    case Load::kContains:
      return boolean(checked_status(PyDict_Check(from) ? PyDict_Contains(from, key()) : PySet_Contains(from, key())));
    case Load::kInstanceDict:
      return checked(PyObject_GenericGetDict(from, nullptr));
    case Load::kTypeAttribute:
      return nb::borrow(_PyType_Lookup(as_type(from), step.key.ptr()));
    case Load::kTypeDict:
      return nb::borrow(type_dict(as_type(from)));
    case Load::kItem:
      return step.index < Py_SIZE(from) ? nb::borrow(PySequence_Fast_ITEMS(from)[step.index]) : nb::object();
    case Load::kElement:
      return element_at(from, static_cast<int32_t>(step.index));
    case Load::kField:
      return unless_raised(Py_TYPE(step.key.ptr())->tp_descr_get(step.key.ptr(), from, nb::handle(from).type().ptr()));
    case Load::kLength:
      return checked(PyLong_FromSsize_t(container_size(from)));
    case Load::kKeys:
      return container_keys(from);
    case Load::kQuery:
      return ask(queries_[step.index], slots);
  }
  return {};
}

inline bool Prologue::passes(const Step& step, PyObject* object, const Slots& slots) const {
  if (object == nullptr) return step.check == Check::kAbsent;
  PyObject* expected = step.weak ? referent(step.expected) : step.expected.ptr();
  switch (step.check) {
    case Check::kPresent:
      return true;
    case Check::kAbsent:
      return false;
    case Check::kValue:
      return object == expected || same_value(object, expected);
    case Check::kIdentity:
      return object == expected && object != Py_None;
    case Check::kType:
      return as_handle(Py_TYPE(object)).is(expected) && (!step.must_be_empty || PyDict_GET_SIZE(object) == 0);
    case Check::kSame:
      return object == slots[step.other].ptr();
    case Check::kTensor:
      return tensors_[step.other].matches(object);
  }
  return false;
}

bool Prologue::are_distinct(const Slots& slots, GuardFailure* failure) const {
  if (distinct_.empty()) return true;
  // An open-addressed table of slots, keyed by the objects in them.
  const size_t mask = std::bit_ceil(distinct_.size() * 4) - 1;
  std::vector<Slot> table(mask + 1, kNoSlot);
  const auto is_new = [&](Slot slot, bool insert) {
    PyObject* object = slots[slot].ptr();
    size_t place = (reinterpret_cast<uintptr_t>(object) * 0x9E3779B97F4A7C15ULL >> 40) & mask;
    while (table[place] != kNoSlot && slots[table[place]].ptr() != object) place = (place + 1) & mask;
    if (table[place] == kNoSlot) {
      if (insert) table[place] = slot;
      return true;
    }
    if (failure != nullptr) {
      *failure = {cat(slot_text(table[place], true), " and ", slot_text(slot, true), " are now the same object"), {}};
    }
    return false;
  };
  return std::ranges::all_of(distinct_, [&](Slot slot) { return is_new(slot, true); }) &&
         std::ranges::all_of(bystanders_, [&](Slot slot) { return is_new(slot, false); });
}

inline bool Prologue::run_step(const Step& step, Slots& slots, GuardFailure* failure) const {
  nb::object owned;
  PyObject* object = nullptr;
  if (looks_up_name(step, slots)) {
    object = find_name(step, slots[step.from].ptr(), runs_);
  } else {
    owned = load(step, slots);
    object = owned.ptr();
  }
  if (!passes(step, object, slots)) {
    if (failure != nullptr) *failure = {failure_text(step, object), lines_[&step - steps_.data()]};
    return false;
  }
  if (step.to != kNoSlot) slots[step.to] = nb::borrow(object);
  return true;
}

// Gives the first step that is still to be run, or nothing if one has failed.
std::optional<size_t> Prologue::take_shortcuts(Slots& slots) const {
  const auto shortcuts = shortcuts_;  // A step may let another thread renew them.
  for (const Shortcut& shortcut : *shortcuts) {
    if (shortcut.version == 0) {
      if (!run_step(steps_[shortcut.step], slots, nullptr)) return std::nullopt;
      continue;
    }
    PyObject* dict = slots[shortcut.from].ptr();
    if (!PyDict_Check(dict) || version_of(dict) != shortcut.version) return shortcut.step;
    if (shortcut.to == kNoSlot) continue;
    if (shortcut.weak_type != nullptr && !as_handle(Py_TYPE(shortcut.item)).is(referent(shortcut.weak_type)))
      return std::nullopt;
    if (shortcut.must_be_empty && PyDict_GET_SIZE(shortcut.item) != 0) return std::nullopt;
    slots[shortcut.to] = nb::borrow(shortcut.item);
  }
  return steps_.size();
}

std::optional<Shortcut> Prologue::shortcut_for(const Step& step, const Slots& slots) const {
  if (!looks_up_name(step, slots) || step.check == Check::kSame || step.check == Check::kTensor) return std::nullopt;
  const nb::object item = nb::borrow(find_name(step, slots[step.from].ptr(), runs_));
  Shortcut shortcut{step.cached_version, item.ptr(), nullptr, step.from, step.to, 0, step.must_be_empty};
  if (runs_ - step.last_change + 1 < patience_ || !passes(step, item.ptr(), slots)) return std::nullopt;
  if (step.check != Check::kType) return shortcut;
  if (step.to == kNoSlot || (!step.weak && !has_fixed_class(item.ptr()))) return std::nullopt;
  if (step.weak) shortcut.weak_type = step.expected.ptr();
  return shortcut;
}

// After a run that passed without shortcuts, or beyond a dict that had changed.
void Prologue::renew_shortcuts(const Slots& slots) const {
  const uint32_t age = runs_ - last_renewal_;
  if (shortcuts_) {
    patience_ = age < 4 * patience_ ? std::min(2 * patience_, kMostPatience) : patience_;
    shortcuts_.reset();
    last_renewal_ = runs_;
    return;
  }
  if (age < patience_) return;
  std::vector<Shortcut> shortcuts;
  std::unordered_map<Slot, uint64_t> checked_versions;
  for (uint32_t i = 0; i < steps_.size(); ++i) {
    Shortcut shortcut = shortcut_for(steps_[i], slots).value_or(Shortcut());
    shortcut.step = i;
    const bool is_implied =
        shortcut.version != 0 && std::exchange(checked_versions[shortcut.from], shortcut.version) == shortcut.version;
    if (!is_implied || shortcut.to != kNoSlot) shortcuts.push_back(shortcut);
    // A query may change any dict.
    if (steps_[i].load == Load::kQuery) checked_versions.clear();
  }
  shortcuts_ = std::make_shared<const std::vector<Shortcut>>(std::move(shortcuts));
  last_renewal_ = runs_;
}

bool Prologue::still_holds(const Step& step, const Slots& slots) const {
  const nb::object object = load(step, slots);
  const bool is_kept = step.to != kNoSlot && step.load != Load::kQuery;
  return is_kept ? is_interchangeable(object, slots[step.to]) : passes(step, object.ptr(), slots);
}

bool Prologue::still_holds(const Slots& slots) const {
  return std::ranges::all_of(steps_, [&](const Step& step) { return still_holds(step, slots); });
}

bool Prologue::containers_still_hold(const Slots& slots) const {
  return std::ranges::all_of(steps_, [&](const Step& step) {
    if (step.must_be_empty && PyDict_GET_SIZE(slots[step.to].ptr()) != 0) return false;
    return finds_by_name(step) || step.load == Load::kSlot || still_holds(step, slots);
  });
}

nb::handle Prologue::found_by(const Step& step, const Slots& slots) {
  if (step.to != kNoSlot || step.check == Check::kSame) return slots[step.to != kNoSlot ? step.to : step.other];
  return step.weak ? referent(step.expected) : step.expected.ptr();
}

std::optional<Prologue::Change> Prologue::first_change(Slots& slots) const {
  const auto failed =
      std::ranges::find_if_not(steps_, [&](const Step& step) { return run_step(step, slots, nullptr); });
  if (failed == steps_.end()) return std::nullopt;
  // A class that each call defines anew, unlike a layer of another class, has the same name.
  const nb::object found = failed->check == Check::kType && failed->weak ? load(*failed, slots) : nb::object();
  PyObject* expected = found ? referent(failed->expected) : nullptr;
  const bool is_redefined = found && !found.type().is(expected) &&
                            (expected == Py_None || qualified_name(expected) == qualified_name(found.type()));
  Change change{failed->check == Check::kTensor ? Change::kTensor : Change::kOther, load_text(*failed, true),
                static_cast<size_t>(failed - steps_.begin())};
  if (failed->check == Check::kIdentity || is_redefined) change.kind = Change::kValue;
  if (failed->check == Check::kValue)
    change.kind = failed->expected.is_none() || PyBool_Check(failed->expected.ptr()) ? Change::kFlag : Change::kValue;
  return change;
}

bool Prologue::run(Slots& slots, GuardFailure* failure) const {
  ++runs_;
  const std::optional<size_t> reached = shortcuts_ ? take_shortcuts(slots) : 0;
  if (!reached && failure == nullptr) return false;
  const size_t next = reached.value_or(0);
  for (const Step& step : std::span(steps_).subspan(next)) {
    if (!run_step(step, slots, failure)) return false;
  }
  if (next < steps_.size()) renew_shortcuts(slots);
  return are_distinct(slots, failure);
}

}  // namespace fulmen::interpreter
