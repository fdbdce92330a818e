#pragma once

#include "ir/trace.h"

namespace fulmen::fusion {

// Whether generated code can compute this primitive.
bool is_fusible(const Op& op);

// Replaces the fusible primitives on enabled devices with fusions, each of which is one kernel.
//
// `trace` is flat and functional, apart from the writes at its end. A fusion's arguments are stored tensors and
// never views. Its results are to be allocated by the caller, with the strides of their types. Views that a
// library op or an output needs stay in the trace, and their roots are stored.
//
// Sizes that are equal must be the same expression. Nothing is assumed of their values.
Trace fuse(const Trace& trace, const std::function<bool(Device)>& enabled);

}  // namespace fulmen::fusion
