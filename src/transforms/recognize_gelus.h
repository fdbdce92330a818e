#pragma once

#include "ir/trace.h"

namespace fulmen {

struct Gelu {
  Value input;
  bool uses_tanh;  // Rather than erf.
};

// The values of a flat trace that are the GELU of one of `inputs`, element for element, whichever way the formula is
// written. They have their input's dtype, but may have been reshaped.
ValueMap<Gelu> recognize_gelus(const Trace& flat, const ValueSet& inputs);

}  // namespace fulmen
