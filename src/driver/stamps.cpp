#include "driver/stamps.h"

#include <algorithm>

#include "interpreter/objects.h"

namespace fulmen::driver {
namespace {

constexpr size_t kMostKept = 16;

bool is_stamp(nb::handle value) {
  PyObject* raw = value.ptr();
  if (raw != nullptr && PyCFunction_Check(raw)) raw = PyCFunction_GET_SELF(raw);
  if (raw == nullptr || raw == Py_None || PyNumber_Check(raw) != 0 || PyCallable_Check(raw) != 0) return false;
  std::string_view type = Py_TYPE(raw)->tp_name;
  bool is_dtype_or_device = type.starts_with("torch.") && !type.starts_with("torch._C.");
  return !is_dtype_or_device && (interpreter::is_atom(raw) || interpreter::is_singleton(raw));
}

}  // namespace

void note_stamp(const interpreter::Frame& frame, std::vector<nb::object>& stamps) {
  if (frame.stack.empty() || !is_stamp(frame.stack.back())) return;
  if (stamps.size() == kMostKept) stamps.erase(stamps.begin());
  stamps.push_back(frame.stack.back());
}

void leave_stamps_unguarded(const Call& call, Misses& misses) {
  if (call.summary.stamps.empty()) return;
  std::vector<std::string> names = call.rest.layout->value_names();
  for (size_t i = 0; i < names.size(); ++i) {
    auto is_there = [&](const nb::object& stamp) { return stamp.is(interpreter::elements(call.rest.values)[i]); };
    if (std::ranges::any_of(call.summary.stamps, is_there)) misses.expect_changes(names[i]);
  }
}

void note_ragged(const interpreter::Frame& frame, std::vector<nb::object>& ragged) {
  PyObject* value = frame.stack.empty() ? nullptr : frame.stack.back().ptr();
  if (value == nullptr) return;
  if (!PyList_CheckExact(value) && !PyTuple_CheckExact(value) && !PyRange_Check(value) && PyIter_Check(value) == 0)
    return;
  if (ragged.size() == kMostKept) ragged.erase(ragged.begin());
  ragged.push_back(nb::borrow(value));
}

}  // namespace fulmen::driver
