#pragma once

#include "ops/backward.h"

namespace fulmen {

// Adds to `active` the results of `op`, and the values in its body, that require a gradient.
void propagate_requires_grad(const Op& op, ValueSet& active);

// `active`, and what then requires a gradient in the whole trace.
ValueSet values_requiring_grad(const Trace& trace, ValueSet active);

// Reverse mode over a trace without mutation. `active` holds all its values that require a gradient, and
// `cotangents` has a value, or an empty one for zero, for each output.
// The trace that comes back has the cotangents as inputs, and freely uses the values of `forward`.
// It has an output for each input of `forward`, empty where the gradient is zero.
Trace differentiate(const Trace& forward, const ValueSet& active, const Values& cotangents,
                    const std::function<void(Backward&)>& pytorch_formula);

}  // namespace fulmen
