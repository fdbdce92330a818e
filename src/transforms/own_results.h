#pragma once

#include "ir/trace.h"

namespace fulmen {

// Adds the copies that keep results apart once CSE has merged values. The first `owned` outputs get memory that no
// input and none of the others among them shares; unless `views_allowed`, they are no views either. Later outputs,
// and the sources of writes, are only kept from aliasing an input that is written.
Trace own_results(const Trace& trace, size_t owned, bool views_allowed = false);

}  // namespace fulmen
