#pragma once

#include "codegen/size_class.h"
#include "loops/schedule.h"

namespace fulmen::codegen {

inline constexpr int64_t kMaxCpuLanes = 1024;

struct CpuLayout {
  loops::Schedule schedule;
  int64_t saved_vectors = 0;  // The length of the arrays that keep a row's values.
  double cycles = 0;          // For each element, roughly.
};

// On the CPU a vector is a run of up to a thousand elements, which the C++ compiler cuts to the machine's width.
// Chooses the run along which most accesses are contiguous, and which values to keep between stages.
CpuLayout lay_out_for_cpu(const loops::Program& program, SizeClass& sizes);

}  // namespace fulmen::codegen
