#pragma once

#include "ir/trace.h"

namespace fulmen {

// Tensor parallelism. Ops that read a gathered tensor work on this rank's part instead, for as long as the parts stay
// independent. A product over the divided dimension ends in an all-reduce, and any other use gets the whole.
// `kept_whole` are values that must stay on the path of the gradient. Takes a trace without mutation.
Trace sink_gathers(const Trace& trace, const ValueSet& kept_whole);

}  // namespace fulmen
