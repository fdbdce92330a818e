#pragma once

#include "loops/program.h"

namespace fulmen::loops {

// Reorders the kept axis of a pointwise program that reads a tensor across its rows, as a transposing copy does,
// so that it goes tile by tile and uses all of each cache line that it fetches.
void tile_transposed_loads(Program& program);

}  // namespace fulmen::loops
