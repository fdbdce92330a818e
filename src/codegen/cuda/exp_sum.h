#pragma once

#include "loops/program.h"

namespace fulmen::codegen {

// The reduction `sum(exp(x - max(x)))` of a row of floats, taken in one pass by rescaling as the maximum grows.
extern const OpInfo kExpSum;

// Uses that wherever a program spells it out, which saves reading a long row a second time.
void use_exp_sums(loops::Program& program);

}  // namespace fulmen::codegen
