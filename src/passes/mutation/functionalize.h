#pragma once

#include "ir/trace.h"

namespace fulmen {

// What becomes of a composite whose result is a view, if nothing writes to that memory.
enum class Views : uint8_t { kOpened, kWhole };

// What becomes of writes to parts of an input that is never written whole.
enum class Parts : uint8_t {
  kSeparate,  // Each is a `prims.update_view`, which can be made in place again.
  kMerged,    // They become primitives, which gradients and batches pass through.
};

// Removes mutation. What remains is one `prims.write` at the end for each input that changes.
// Written tensors must be dense, reached by primitive views other than `expand`, and aliased by no other input.
Trace functionalize(const Trace& trace, Views views = Views::kOpened, Parts parts = Parts::kSeparate);

// The same for the tensors that the trace computes. Writes to its inputs stay as they are, outside any composite.
Trace functionalize_temporaries(const Trace& trace);

}  // namespace fulmen
