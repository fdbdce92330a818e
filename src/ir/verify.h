#pragma once

#include "ir/trace.h"

namespace fulmen {

// As `verify`, but takes on trust the types and bodies of the ops that it shares with a verified trace.
void verify_changes(const Trace& trace, const Trace& verified);

}  // namespace fulmen
