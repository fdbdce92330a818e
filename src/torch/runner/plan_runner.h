#pragma once

#include "runtime/plan.h"
#include "torch/runner/prepared_call.h"
#include "torch/tensor.h"

namespace fulmen::torch {

// How often this thread has found that a meta kernel predicted the wrong strides. Each is corrected for later traces.
size_t layout_corrections();

// Tells autograd of writes to these inputs that PyTorch does not see.
void announce_writes(const Tensors& inputs, const std::vector<int>& written);

// Runs a plan on real tensors. The caller turns off autograd and autocast if `calls_pytorch()`.
class PlanRunner {
 public:
  explicit PlanRunner(const Trace& trace);

  // Is given each step, the registers, and a function that executes the step. It may supply the results instead,
  // or leave null those that only the caller reads.
  using Watcher = std::function<void(const Plan::Step&, Tensors&, const std::function<void()>&)>;

  // Lets go of each input after its last use.
  // While a CUDA graph is captured, `lanes` switches streams so that independent steps run side by side.
  Tensors run(Tensors inputs, const Numbers& numbers, nb::handle lanes = {}, const Watcher& watcher = {}) const;

  // Runs only the steps at these positions, from the tensors of some registers. Gives the tensors of all registers.
  Tensors run_steps(std::span<const size_t> positions, Tensors registers, const Numbers& numbers) const;

  // Has PyTorch run one of the calls alone, and gives its results.
  Tensors call(size_t position, const Tensors& args, const Numbers& numbers) const;

  bool calls_pytorch() const { return calls_pytorch_; }
  const Plan& plan() const { return plan_; }
  class Resumable;

 private:
  class Frame;
  struct Prepared {
    std::optional<PreparedCall> call;
    nb::object offset;          // Null if it is symbolic.
    Expr elements;              // Of the largest value in a CPU kernel.
    bool is_predicted = false;  // A meta kernel gave its result types.
    // The results whose sizes were extrapolated. The first run drops those that even the meta kernel gets wrong.
    mutable std::vector<int> checked;
  };

  void enter_device(std::optional<Entered>& on_device) const;

  Plan plan_;
  bool is_backward_;                        // Its ops have the lines of forward's.
  std::vector<TensorSpec> specs_;           // One for each register.
  std::vector<int> symbolic_type_indices_;  // For each register, its place in `symbolic_types_`, or -1.
  std::vector<TensorType> symbolic_types_;
  mutable bool has_run_ = false;
  std::vector<Prepared> prepared_;
  std::optional<Device> gpu_;  // The first that it launches on.
  bool calls_pytorch_ = false;
};

// One run of a plan that writes to no input, made a stretch at a time with other code in between.
class PlanRunner::Resumable {
 public:
  Resumable(const PlanRunner& runner, Tensors inputs, Numbers numbers);
  Resumable(const Resumable&) = delete;
  Resumable& operator=(const Resumable&) = delete;
  ~Resumable();

  // Runs what is left of the steps before `end`.
  void advance(size_t end);
  size_t position() const { return position_; }

  // Gives up a register that no step still needs. Null if `divert` took its place.
  nb::object take(int index);

  // Has a coming call add its matrix product to `total`, in place of giving a result.
  void divert(size_t step, nb::object total);

  bool fits(int index, nb::handle tensor);

 private:
  const PlanRunner& runner_;
  Numbers numbers_;
  std::unique_ptr<Frame> frame_;
  size_t position_ = 0;
  std::unordered_map<size_t, nb::object> totals_;
};

}  // namespace fulmen::torch
