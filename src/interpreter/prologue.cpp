#include "interpreter/prologue.h"

#include <algorithm>
#include <bit>

#include "interpreter/objects.h"

namespace fulmen::interpreter {
namespace {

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

// Most steps look up a name in a dict that has not changed since the last call.
PyObject* find_name(const Step& step, PyObject* dict) {
#if PY_VERSION_HEX < 0x030D0000
  // No two states of any dicts share a version. Later Pythons do not keep it up to date.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
  const uint64_t version = reinterpret_cast<PyDictObject*>(dict)->ma_version_tag;
#pragma GCC diagnostic pop
  if (version != step.cached_version) {
    step.cached_item = dict_find(dict, step.key).ptr();
    step.cached_version = version;
  }
  return step.cached_item;
#else
  return dict_find(dict, step.key).ptr();
#endif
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

bool Prologue::run(Slots& slots, GuardFailure* failure) const {
  for (const Step& step : steps_) {
    nb::object owned;
    PyObject* object = nullptr;
    if ((step.load == Load::kDictItem || step.load == Load::kContains) && step.key &&
        PyUnicode_CheckExact(step.key.ptr()) && PyDict_Check(slots[step.from].ptr())) {
      object = find_name(step, slots[step.from].ptr());
      if (step.load == Load::kContains) object = object != nullptr ? Py_True : Py_False;
    } else {
      owned = load(step, slots);
      object = owned.ptr();
    }
    if (!passes(step, object, slots)) {
      if (failure != nullptr) *failure = {failure_text(step, object), lines_[&step - steps_.data()]};
      return false;
    }
    if (step.to != kNoSlot) slots[step.to] = nb::borrow(object);
  }
  return are_distinct(slots, failure);
}

}  // namespace fulmen::interpreter
