#pragma once

#include "fusion/program.h"

namespace fulmen::codegen {

// Defines `extern "C" int kernel(void* const* buffers, long long begin, long long end)`, which runs that range
// of tasks. It gives 0, or one more than the position of a fault in `Program::faults`.
struct CpuSource {
  std::string prelude;
  std::string kernel;
  int64_t tasks = 0;
  int64_t work = 0;  // Scalar operations in all, roughly.
};

CpuSource emit_cpu(const fusion::Program& program);

}  // namespace fulmen::codegen
