#pragma once

#include "kernels/template.h"

namespace fulmen::kernels {

// Moves a float32 matmul to the tensor cores if one operand is thin and the other was widened from bfloat16, as with
// LoRA's adapters and their gradients. The thin one is cut into three bfloat16 pieces, so every product stays exact.
Trace narrow_widened_matmuls(const Trace& trace, const Options& options);

}  // namespace fulmen::kernels
