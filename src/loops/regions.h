#pragma once

#include "loops/program.h"

namespace fulmen::loops {

// Divides a pointwise program's elements where one of its tests changes its answer, as between the parts of a `cat`.
// Each region keeps only the instructions that it needs. Gives nothing if no test has a constant boundary.
std::vector<Program> divide_at_test(const Program& program);

// One region for each place in a very short last dimension, if its indices have one.
std::vector<Program> divide_by_phase(const Program& program);

}  // namespace fulmen::loops
