#pragma once

#include "ir/trace.h"

namespace fulmen {

// Drops the top-level ops that neither an output nor an effect depends on.
Trace eliminate_dead_code(const Trace& trace);

}  // namespace fulmen
