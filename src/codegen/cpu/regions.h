#pragma once

#include "codegen/cpu/lanes.h"

namespace fulmen::codegen {

// A share of a kernel's elements, with loops of its own.
struct CpuRegion {
  loops::Program program;
  CpuLayout layout;
};

// The whole program, unless it is cheaper in regions.
std::vector<CpuRegion> choose_regions(const loops::Program& program, SizeClass& sizes);

}  // namespace fulmen::codegen
