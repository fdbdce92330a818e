#pragma once

#include "kernels/template.h"

namespace fulmen::kernels {

// Makes one op of matmuls whose results are only added up, such as the gradients that reach a shared input.
// A float32 matmul with a short K joins in, as pieces of bfloat16, if the sum is rounded to that. So LoRA's adapters
// ride along with their base. A matmul of a `cat` along K is such a sum too.
Trace join_sums_of_matmuls(const Trace& trace, const Options& options);

}  // namespace fulmen::kernels
