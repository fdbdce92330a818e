#pragma once

#include "runtime/stretches.h"
#include "torch/plan_runner.h"

namespace fulmen::driver {

// A backward pass under way, which runs only as far as the gradients that it is asked for.
class BackwardPass {
 public:
  // `owner` keeps the runner and the milestones alive.
  BackwardPass(std::shared_ptr<const void> owner, const torch::PlanRunner& runner, const Milestones& milestones,
               torch::Tensors arguments, Numbers numbers);

  // One that has already run, with a gradient or null for each input.
  explicit BackwardPass(torch::Tensors gradients) : finished_(std::move(gradients)) {}

  // Whether the input's gradient is a matrix product that is still to be computed.
  bool could_add_to_total(size_t input) const;

  // The gradients of these inputs, null where there is none. An input that has one of `totals` may have its gradient
  // added to that instead.
  torch::Tensors finish(const std::vector<size_t>& inputs, const torch::Tensors& totals);

 private:
  // An argument that a later step reads. Hooks run during a pause, and could overwrite it.
  struct Watched {
    nb::object tensor;
    nb::object version;
    torch::ByteRange memory;
    Milestones::Span reads;
  };

  void add_to_total(const Milestones::Gradient& gradient, const nb::object& total);
  void check_arguments(size_t end);

  std::shared_ptr<const void> owner_;
  const Milestones* milestones_ = nullptr;
  std::vector<Watched> watched_;
  std::unique_ptr<torch::PlanRunner::Resumable> run_;
  torch::Tensors finished_;
};

}  // namespace fulmen::driver
