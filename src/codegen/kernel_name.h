#pragma once

#include "loops/program.h"

namespace fulmen::codegen {

// The symbol that profilers and debuggers show, such as fulmen_rows_sum_rsqrt. Equal programs have the same one.
std::string kernel_name(const loops::Program& program);

}  // namespace fulmen::codegen
