#pragma once

#include "loops/program.h"

namespace fulmen::loops {

// A CPU's vectors must not straddle the places where indices jump. If no constant length avoids them, as with an
// operand that is broadcast over a symbolic last dimension, this cuts the fast axis into runs: see `Program::run`.
void cut_into_runs(Program& program);

// Whether a CPU's vectors lie along `j` rather than `i`.
bool has_cpu_vectors_along_rows(const Program& program);

// The divisors by which a program's indices take this variable apart.
std::vector<Expr> periods_of(const Program& program, const char* variable);

}  // namespace fulmen::loops
