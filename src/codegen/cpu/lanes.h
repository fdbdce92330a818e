#pragma once

#include "fusion/schedule.h"

namespace fulmen::codegen {

// On the CPU a vector is a run of up to a thousand elements, which the C++ compiler cuts to the machine's width.
// Chooses the run along which most accesses are contiguous, and which values to keep between stages.
fusion::Schedule schedule_for_cpu(const fusion::Program& program);

}  // namespace fulmen::codegen
