#pragma once

#include "ir/trace.h"

namespace fulmen {

// What becomes of a composite whose result is a view, if nothing writes to that memory.
enum class Views : uint8_t { kOpened, kWhole };

// Removes mutation. What remains is one `prims.write` at the end for each input that changes.
// Written tensors must be dense, reached by primitive views other than `expand`, and aliased by no other input.
Trace functionalize(const Trace& trace, Views views = Views::kOpened);

}  // namespace fulmen
