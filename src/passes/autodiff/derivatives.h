#pragma once

#include "ops/backward.h"
#include "passes/autodiff/linear_ops.h"

// Derivatives that become part of the program, where they can be transformed and differentiated in their turn.
// In each, `function` has no mutation, its inputs are what it is differentiated by, and it may use other values.
namespace fulmen {

// PyTorch's formula for an op, in a form that can be differentiated again.
using Formula = std::function<void(Backward&)>;

// Reverse mode. The trace that comes back has the cotangents as inputs, and freely uses the values of `function`.
// Each of its outputs owns its memory.
Trace vjp(const Trace& function, const Values& cotangents, const Formula& formula);

// Forward mode, likewise. An output is empty where it does not depend on the inputs.
Trace jvp(const Trace& function, const Values& tangents, const Formula& formula, const ForwardRule& forward_rule);

// The values that a trace uses and does not define, in order of first use.
Values free_values(const Trace& trace);

// Opens the composites whose bodies hide any of these values.
Trace reveal(const Trace& trace, const Values& values);

// The same ops, down to their bodies, as if they had been recorded with gradients on or off.
std::vector<OpRef> with_grad_mode(const std::vector<OpRef>& ops, bool enabled);

// Whether some op other than a view was recorded with gradients on.
bool computes_with_grad(const std::vector<OpRef>& ops);

}  // namespace fulmen
