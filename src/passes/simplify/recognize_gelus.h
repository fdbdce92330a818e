#pragma once

#include "ir/trace.h"

namespace fulmen {

// The values of a flat trace that are the tanh form of GELU of one of `inputs`, whichever way the formula is written,
// each with that input. They have its dtype, but may have been reshaped.
ValueMap<Value> recognize_gelus(const Trace& flat, const ValueSet& inputs);

}  // namespace fulmen
