#pragma once

#include <set>

#include "codegen/cuda/layout.h"
#include "codegen/indices.h"

namespace fulmen::codegen {

// What a compound kernel does for one of its parts, besides naming its buffers.
struct Surroundings {
  std::string block = "blockIdx.x";  // The number of the block among the part's. If empty, each thread has its `i`.
  std::set<int> held;                // Buffers whose name is the thread's element or vector, rather than a pointer.
  std::set<int> stored_once;         // Results that every block computes.
};

struct PartText {
  std::string statements;
  std::vector<int> alignments;  // What they assume of each buffer.
};

PartText write_part(const fusion::Program& program, const CudaLayout& layout, const Surroundings& surroundings,
                    bool has_aligned_arguments, Indices& indices);

}  // namespace fulmen::codegen
