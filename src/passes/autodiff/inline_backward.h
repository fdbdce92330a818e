#pragma once

#include "ops/backward.h"

// Backward passes that the program runs itself, as part of its trace.
namespace fulmen {

// These bracket such a pass. Their operands are kept in memory, and no kernel spans either of them.
extern const OpInfo kBeginBackward;  // (saved values)
extern const OpInfo kEndBackward;    // (gradients)

inline bool is_barrier(const Op& op) { return op.is(kBeginBackward) || op.is(kEndBackward); }

bool calls_backward(const Trace& trace);

// What those calls differentiate with respect to.
ValueSet gradient_targets(const Trace& trace);

// Replaces each kGradients with the ops that compute them. Takes a trace without mutation.
Trace inline_backward(const Trace& trace, const std::function<void(Backward&)>& pytorch_formula);

// Makes each pass recompute what is cheaper than keeping it, apart from what is `kept`. Takes a flat trace, and CSE
// would undo it.
Trace recompute_in_backward(const Trace& trace, const ValueSet& kept, std::optional<double> memory_budget);

}  // namespace fulmen
