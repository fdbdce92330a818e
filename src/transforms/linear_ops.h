#pragma once

#include "ir/trace.h"

namespace fulmen {

// Some linear ops have a gradient that is not their transpose: where indices repeat, or for an embedding's padding.
// In the trace that comes back, which is good only for differentiating twice, transposing their gradients gives the ops
// themselves. The values stay the same.
Trace with_exact_transposes(const Trace& trace);

}  // namespace fulmen
