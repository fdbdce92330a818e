#pragma once

#include "loops/program.h"

namespace fulmen::loops {

// An estimate of a kernel's time, as the number of bytes that its device could move meanwhile.
double cost_of(const Program& program);

}  // namespace fulmen::loops
