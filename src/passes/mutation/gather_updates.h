#pragma once

#include "ir/trace.h"

namespace fulmen {

// Brings together the elementwise ops that update each input. An optimizer may take all its parameters through one op
// before the next, and fusion looks only so far. Takes a flat trace without dead code.
Trace gather_updates(const Trace& trace);

}  // namespace fulmen
