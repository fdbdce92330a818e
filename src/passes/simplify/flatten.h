#pragma once

#include "ir/trace.h"

namespace fulmen {

// Replaces composites by their bodies, at every depth, except those for which `keep_whole` holds.
Trace flatten(const Trace& trace, const std::function<bool(const Op&)>& keep_whole = {});

}  // namespace fulmen
