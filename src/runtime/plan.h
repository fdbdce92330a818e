#pragma once

#include "ir/trace.h"
#include "runtime/kernel.h"

namespace fulmen {

class LibraryProduct;

// A trace made ready to run: a flat list of steps over numbered registers, each of which holds one tensor.
struct Plan {
  struct Step {
    enum Kind : uint8_t {
      kLaunch,  // Allocates the results and runs `kernel`.
      kView,    // Shows the memory of its one argument, from `offset` on, with the result's sizes and strides.
      kCall,    // Has PyTorch run `op`.
    };
    Kind kind;
    OpRef op;
    std::vector<int> args;  // For a call, in the order of `op->args.tensors()`.
    std::vector<int> results;
    std::vector<int> released;  // Registers that no later step reads.
    std::shared_ptr<const Kernel> kernel;
    std::shared_ptr<const LibraryProduct> product;  // Tried before PyTorch, for a call.
    Expr offset;
    std::vector<int>
        destinations;  // For each result of a launch, the argument's register that it is written into, or -1.
    OpRef in_place;    // Called in place of `op`, whose first argument is a temporary that nothing else reads.
  };

  Values registers;  // The inputs come first.
  size_t input_count = 0;
  std::vector<Step> steps;
  std::vector<int> outputs;
  std::vector<int> written_inputs;
  std::vector<int> roots;         // For each register, the one that owns its memory.
  size_t first_final_kernel = 0;  // Among the steps, or past them.
};

// Compiles or loads the kernels of the trace's fusions.
Plan make_plan(const Trace& trace);

}  // namespace fulmen
