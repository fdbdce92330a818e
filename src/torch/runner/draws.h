#pragma once

#include <map>

#include "torch/runner/plan_runner.h"

// Random ops that PyTorch runs between the CUDA graphs of a plan, as it would in eager.
namespace fulmen::torch {

// For the position of each random step, the types of its results, with nothing for one that is None. Meta kernels get
// some of them wrong, and a capture cannot find out without drawing.
using DrawnTypes = std::map<size_t, std::vector<std::optional<TensorType>>>;

// Runs the plan as usual, and notes those types. They are left empty if a result is on the host.
Tensors rehearse(const PlanRunner& runner, Tensors inputs, const Numbers& numbers, DrawnTypes& types);

// It reads its arguments from the graphs' memory, and its results are copied there.
class Draw {
 public:
  // Stands in for the step during a capture, and puts results that are still to be filled into the registers.
  Draw(const PlanRunner& runner, const Plan::Step& step, Tensors& registers, const DrawnTypes& types);

  void run(const PlanRunner& runner, const Numbers& numbers, Device device, void* stream) const;

 private:
  struct Result {
    size_t index;
    TensorSpec spec;
    ByteRange memory;
  };

  size_t position_;
  Tensors args_;  // They do not own their memory.
  std::vector<Result> results_;
};

}  // namespace fulmen::torch
