#pragma once

#include "ir/builder.h"
#include "kernels/template.h"

namespace fulmen::fusion {

// Emits the calls of cuDNN for an op `prims::attention(queries, keys, values, is_causal, scale)`, or gives nothing.
using CudnnCall = std::function<std::optional<Values>(Builder&, const Op&, const ValueSet& active)>;

// Decides who runs each attention op, forward and backward together. One that a library runs gives way to its calls.
// One that templates run stays whole, with a mask that the trace computes inlined if they can take that.
// `active` has the values that require a gradient. `call_cudnn` may be empty.
Trace select_attention(const Trace& trace, const ValueSet& active, const kernels::Options& options,
                       const CudnnCall& call_cudnn);

}  // namespace fulmen::fusion
