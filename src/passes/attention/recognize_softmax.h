#pragma once

#include "ir/trace.h"

namespace fulmen {

// Whether `recognize_softmax` could find anything.
bool may_have_softmax_attention(const Trace& trace);

// Where `scaled_dot_product_attention` has no fused kernel, shows the ops to which it falls back.
Trace open_math_kernels(const Trace& trace);

// Makes an `ops::kAttention` of a softmax between two batched matmuls, with those ops as its body. It takes what
// `flex_attention` is traced to, and what a program writes out for operands of a half type. If it `takes_math_kernel`,
// that includes the ops to which `scaled_dot_product_attention` falls back.
// `active` has the values that require a gradient, and `watched` those whose own gradient can be asked for.
Trace recognize_softmax(const Trace& trace, const ValueSet& active, const ValueSet& watched, bool takes_math_kernel);

}  // namespace fulmen
