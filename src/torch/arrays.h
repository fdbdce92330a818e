#pragma once

#include "torch/api.h"

// Stand-ins for what NumPy computes during a call. The real object is in a slot.
namespace fulmen::torch {

inline bool is_array_stand_in(nb::handle object) {
  static nb::handle type = api("ArrayStandIn");
  return object.type().is(type);
}

inline Slot array_slot(nb::handle stand_in) { return nb::cast<Slot>(stand_in.attr("slot")); }

// Whether a result needs a stand-in.
inline bool is_array_result(nb::handle object) {
  static nb::handle test = api("is_array_result");
  return !PyBool_Check(object.ptr()) && is_true(test(object));
}

}  // namespace fulmen::torch
