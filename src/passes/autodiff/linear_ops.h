#pragma once

#include "ir/trace.h"

namespace fulmen {

// Gives the tangent of each result of an op from that of each operand. Those of integers are empty, in and out.
using ForwardRule = std::function<Values(Builder& b, const Op& op, const Values& tangents)>;

// Some ops have a gradient that is not the transpose of their forward derivative: where indices repeat, for an
// embedding's padding, or because it is made symmetric. In the trace that comes back, which is good only for
// differentiating twice, transposing their gradients gives the ops themselves if they are linear, and otherwise what
// `pytorch_rule` emits. The values stay the same.
Trace with_exact_transposes(const Trace& trace, const ForwardRule& pytorch_rule);

}  // namespace fulmen
