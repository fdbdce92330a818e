#pragma once

#include "ir/trace.h"

namespace fulmen {

// Puts an `ops::kMatmul` over each library call that multiplies matrices, also in the bodies of composites such as
// `einsum`. Later passes know only that op.
Trace canonicalize_matmuls(Trace trace);

// The reverse, for users' executors and passes and for what no kernel has taken.
Trace open_matmuls(Trace trace);

}  // namespace fulmen
