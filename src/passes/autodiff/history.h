#pragma once

#include "ir/trace.h"

// What `backward()` would go through, in a trace without mutation.
namespace fulmen {

// `gradients(roots, cotangents, targets, earlier, keeps_graph)`: a call of `backward()` inside the program. It gives
// the gradient of each target, plus its `earlier` one where that is not None. Nothing differentiates it.
extern const OpInfo kGradients;

// `leaf(x, anchor)`: x after `requires_grad_()`, with a gradient that only the trace can ask for. The anchor is an
// input that requires a gradient and gets none. It gives a history to the results that depend on no other such input.
extern const OpInfo kLeaf;

// Backward can run through such an op any number of times.
bool saves_nothing(const Op& op);

// The trace with the composites opened that are differentiated through their bodies.
Trace open_for_autodiff(const Trace& trace);

// The part of an opened trace that lies between some values and the roots.
struct History {
  History(const Trace& opened, const Values& roots, const Values& sources);

  std::vector<OpRef> ops;  // In the trace's order.
  ValueSet active;         // All that depends on the sources.
  Values reached;          // The sources that the roots depend on, in the order in which their gradients are complete.
};

// A write under no_grad leaves a tensor its place in the graph. This gives each value as it was before such writes.
Values before_overwrites(const Trace& opened, Values values);

// The results of the ops whose saved tensors eager would have freed, in the trace's calls of `backward()`.
ValueSet spent_values(const Trace& opened);

}  // namespace fulmen
