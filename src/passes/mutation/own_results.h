#pragma once

#include "ir/trace.h"

namespace fulmen {

// Adds the copies that keep results apart once CSE has merged values. The first `owned` outputs get memory that no
// input and none of the others among them shares; unless `views_allowed`, they are no views either. Later outputs
// are copied if they are in `copied`, and the sources of writes if they alias an input that is written.
Trace own_results(const Trace& trace, size_t owned, const ValueSet& copied, bool views_allowed);

}  // namespace fulmen
