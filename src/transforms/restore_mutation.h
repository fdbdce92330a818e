#pragma once

#include "ir/trace.h"

namespace fulmen {

// Updates an input in place, rather than copying all of it twice, where only part of it changes and nothing else
// reads its old contents. That is how a KV cache is written. Takes a flat trace without dead code.
Trace restore_mutation(const Trace& trace);

}  // namespace fulmen
