#pragma once

#include "loops/program.h"

namespace fulmen::fusion {

// Replaces the sizes, strides, offsets and numbers that vary between calls with the program's own symbols, numbered
// in order of use, and gives what each stands for. Programs that differ only in such expressions become equal.
std::vector<Expr> extract_parameters(Program& program);

// The program for calls in which each parameter is a multiple of its unit, in a form that shows it.
Program with_multiples(Program program, const std::vector<int64_t>& units);

}  // namespace fulmen::fusion
