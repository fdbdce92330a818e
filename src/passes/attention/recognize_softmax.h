#pragma once

#include "ir/trace.h"

namespace fulmen {

// Whether `recognize_softmax` could find anything.
bool may_have_softmax_attention(const Trace& trace);

// Makes an `ops::kAttention` of a softmax between two batched matmuls, in the form that `flex_attention` is traced to:
// wide scores, any function of each and any mask, and zeros for a query that sees no key. Those ops are its body.
// `active` has the values that require a gradient, and `watched` those whose own gradient can be asked for.
Trace recognize_softmax(const Trace& trace, const ValueSet& active, const ValueSet& watched);

}  // namespace fulmen
