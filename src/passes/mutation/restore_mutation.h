#pragma once

#include "passes/aliases.h"

namespace fulmen {

// Makes the `prims.update_view`s of each input in place, so that they touch only their parts, as for a KV cache.
// Whatever reads a part's old contents is made to run first, or gets a copy. Takes a flat trace without dead code.
Trace restore_mutation(const Trace& trace);

// Whether an op works on a copy of the very part that a `prims.update_view` replaces, and could do without the copy.
bool updates_own_part(const Op& op, const Op& update, const Aliases& aliases);

}  // namespace fulmen
