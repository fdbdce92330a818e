#pragma once

#include "loops/program.h"

namespace fulmen::loops {

// Divides a pointwise program's elements where one of its tests changes its answer, as between the parts of a `cat`.
// Each region keeps only the instructions that it needs. Gives nothing if no test has a constant boundary.
std::vector<Program> divide_at_test(const Program& program);

// A pointwise program over half as many elements, each of which does the work of one in either half of a period.
// The program binds no variables.
Program fold_halves(const Program& program, int64_t period);

// One region for each place in a very short last dimension, if its indices have one.
std::vector<Program> divide_by_phase(const Program& program);

}  // namespace fulmen::loops
