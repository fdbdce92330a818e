#pragma once

#include "runtime/stretches.h"
#include "torch/runner/plan_runner.h"

namespace fulmen::driver {

// A backward pass under way, which runs only as far as the gradients that it is asked for.
class BackwardPass {
 public:
  BackwardPass(const torch::PlanRunner& runner, const Milestones& milestones, torch::Tensors arguments,
               Numbers numbers);

  // Whether the input's gradient is a matrix product that is still to be computed.
  bool could_add_to_total(size_t input) const;

  // The gradients of these inputs, null where there is none. An input that has one of `totals` may have its gradient
  // added to that instead.
  torch::Tensors finish(const std::vector<size_t>& inputs, const torch::Tensors& totals);

 private:
  // An argument that a later step reads. Hooks run during a pause, and could overwrite it.
  struct Watched {
    nb::object tensor;
    int64_t version;
    torch::ByteRange memory;
    Milestones::Span reads;
  };

  void add_to_total(const Milestones::Gradient& gradient, const nb::object& total);
  void check_arguments(size_t end);

  const Milestones* milestones_;
  std::vector<Watched> watched_;
  std::unique_ptr<torch::PlanRunner::Resumable> run_;
};

}  // namespace fulmen::driver
