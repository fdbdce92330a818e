#pragma once

#include "torch/bridge.h"

// Stand-ins for what NumPy computes during a call. The real object is in a slot.
namespace fulmen::torch {

inline bool is_array_stand_in(nb::handle object) { return object.type().is(bridge().array_stand_in); }

inline Slot array_slot(nb::handle stand_in) { return nb::cast<Slot>(stand_in.attr("slot")); }

// Whether a result needs a stand-in.
inline bool is_array_result(nb::handle object) {
  return !PyBool_Check(object.ptr()) && bridge().is_array_result(object);
}

}  // namespace fulmen::torch
