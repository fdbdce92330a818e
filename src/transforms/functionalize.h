#pragma once

#include "ir/trace.h"

namespace fulmen {

// Removes mutation. What remains is one `prims.write` at the end for each input that changes.
// Written tensors must be dense, reached by primitive views other than `expand`, and aliased by no other input.
Trace functionalize(const Trace& trace);

}  // namespace fulmen
