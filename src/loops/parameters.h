#pragma once

#include "loops/program.h"

namespace fulmen::loops {

// Replaces the sizes, strides, offsets and numbers that vary between calls with the program's own symbols, numbered
// in order of use, and gives what each stands for. Programs that differ only in such expressions become equal.
// A template's kernel has more `sizes`, and `inner` programs that share its parameters.
std::vector<Expr> extract_parameters(Program& program, const std::vector<Expr*>& sizes,
                                     const std::vector<Program*>& inner);

// The program for calls in which each parameter is a multiple of its unit, in a form that shows it.
Program with_multiples(Program program, const std::vector<int64_t>& units);

}  // namespace fulmen::loops
