// The numbers that change between calls, for which the program is given symbolic ones.
#include "interpreter/capture.h"
#include "interpreter/ledger/ledger.h"

namespace fulmen::interpreter {
namespace {

constexpr Py_ssize_t kMaxVaryingTupleSize = 64;

}  // namespace

// Tracks a number, or a short tuple of numbers, that may differ in later calls. Gives null for anything else.
nb::object Ledger::track_varying(const Step& step, nb::handle object, const Source* parent) {
  const auto is_number = [](PyObject* item) { return PyLong_CheckExact(item) || PyFloat_CheckExact(item); };
  PyObject* raw = object.ptr();
  if (raw == nullptr) return {};
  const bool is_tuple = (PyTuple_CheckExact(raw) || Py_TYPE(raw)->tp_name == std::string_view("torch.Size")) &&
                        Py_SIZE(raw) <= kMaxVaryingTupleSize;
  const std::span<PyObject* const> items = is_tuple ? elements(object) : std::span(&raw, 1);
  if (!std::ranges::all_of(items, is_number)) return {};
  if (is_tuple) before_measuring(object);
  const bool is_argument = parent->slot == kArgsSlot || parent->slot == kKwargsSlot;
  const bool is_likely_to_vary = is_resumed_ && is_argument && PyFloat_CheckExact(raw);
  const std::string path = path_of(step);
  const auto origin = [&](size_t i) {
    return Origin{is_tuple ? cat(path, "[", i, "]") : path, is_argument && !is_resumed_, is_likely_to_vary};
  };
  std::vector<bool> varies;
  for (size_t i = 0; i < items.size(); ++i) varies.push_back(tracer_.varies(items[i], origin(i)));
  if (std::ranges::count(varies, true) == 0) return {};

  const auto load = [&](Step loading, nb::handle found) {
    expect(loading, Check::kType, found.type());
    const Slot slot = loading.to = new_slot();
    emit(std::move(loading));
    loaded_.emplace_back(slot, nb::borrow(found));
    return slot;
  };
  const Slot slot = load(step, object);
  if (!is_tuple) return tracer_.adopt_number(object, slot, origin(0));
  track({.load = Load::kLength, .from = slot}, nb::int_(items.size()), parent);
  std::vector<nb::object> seen;
  for (uint32_t i = 0; i < items.size(); ++i) {
    const Step item{.load = Load::kItem, .from = slot, .index = i};
    if (!varies[i]) track(item, items[i], parent);
    seen.push_back(varies[i] ? tracer_.adopt_number(items[i], load(item, items[i]), origin(i)) : nb::borrow(items[i]));
  }
  return object.type()(tuple_of(seen));
}

// Tracks what a container or an object holds under `key`, and gives it as the program is to see it.
nb::object Ledger::track_item(const Step& step, nb::handle key, nb::handle object, Source& parent) {
  nb::object symbolic = track_varying(step, object, &parent);
  if (!symbolic) {
    track(step, object, &parent);
    return nb::borrow(object);
  }
  if (!parent.stand_ins) parent.stand_ins = nb::dict();
  dict_store(parent.stand_ins, key, symbolic);
  return symbolic;
}

nb::handle Ledger::stand_in(const Source* source, nb::handle key) {
  return source != nullptr && source->stand_ins ? dict_find(source->stand_ins, key) : nb::handle();
}

void Ledger::drop_stand_in(Source& source, nb::handle key) {
  if (stand_in(&source, key)) dict_store(source.stand_ins, key, {});
}

}  // namespace fulmen::interpreter
