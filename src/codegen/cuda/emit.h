#pragma once

#include "fusion/program.h"

namespace fulmen::codegen {

// Defines an `extern "C" __global__` function called `name`, which takes one pointer for each buffer.
struct CudaSource {
  std::string prelude;
  std::string kernel;
  std::string name;
  int64_t blocks = 0;
  int64_t threads = 0;
  std::vector<int> alignments;  // What it assumes of each buffer's address, in bytes.
};

// Results are always taken to be aligned to 16 bytes.
CudaSource emit_cuda(const fusion::Program& program, bool has_aligned_arguments);

}  // namespace fulmen::codegen
