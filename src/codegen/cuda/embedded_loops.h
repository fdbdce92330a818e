#pragma once

#include <set>

#include "codegen/cuda/layout.h"
#include "codegen/indices.h"

namespace fulmen::codegen {

// What a hand-written kernel does for loops inside it, besides naming their buffers.
struct Surroundings {
  std::string block = "blockIdx.x";  // The number of the block among theirs. If empty, each thread has its `i`.
  std::set<int> held;                // Buffers whose name is the thread's element or vector, or one for each step.
  bool has_scratch = false;          // Whether it declares `scratch`, with a `u64` for each lane of each thread.
  std::set<int> stored_once;         // Results that every block computes.
};

struct EmbeddedText {
  std::string statements;
  std::vector<int> alignments;  // What they assume of each buffer.
};

EmbeddedText write_embedded(const loops::Program& program, const CudaLayout& layout, const Surroundings& surroundings,
                            bool has_aligned_arguments, Indices& indices);

}  // namespace fulmen::codegen
