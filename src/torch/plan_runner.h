#pragma once

#include "runtime/plan.h"
#include "torch/tensor.h"

namespace fulmen::torch {

using Tensors = std::vector<nb::object>;

// A call of PyTorch for an op, with everything but its tensors and symbols converted beforehand.
class PreparedCall {
 public:
  explicit PreparedCall(OpRef op);

  // `tensor(i)` gives the i-th of `op->args.tensors()`.
  nb::object operator()(const std::function<nb::handle(size_t)>& tensor, const Numbers& numbers) const;

  const Op& op() const { return *op_; }

 private:
  OpRef op_;
  nb::handle function_;
  Tensors constants_;  // One for each argument, null if it holds tensors or symbols.
  nb::object keyword_names_;
};

// How often this thread has found that a meta kernel predicted the wrong strides. Each is corrected for later traces.
size_t layout_corrections();

// Tells autograd of writes to these inputs that PyTorch does not see.
void announce_writes(const Tensors& inputs, const std::vector<int>& written);

// Runs a plan on real tensors. The caller turns off autograd and autocast if `calls_pytorch()`.
class PlanRunner {
 public:
  explicit PlanRunner(const Trace& trace);

  // Lets go of each input after its last use.
  // While a CUDA graph is captured, `lanes` switches streams so that independent steps run side by side.
  Tensors run(Tensors inputs, const Numbers& numbers, nb::handle lanes = {}) const;

  bool calls_pytorch() const { return calls_pytorch_; }
  const Plan& plan() const { return plan_; }

 private:
  class Frame;
  struct Prepared {
    std::optional<PreparedCall> call;
    nb::object offset;  // Null if it is symbolic.
    Expr elements;      // Of the largest value in a CPU kernel.
    // The results whose sizes were extrapolated. The first run drops those that even the meta kernel gets wrong.
    mutable std::vector<int> checked;
  };

  void correct_prediction(int index, nb::handle tensor) const;

  Plan plan_;
  std::vector<TensorSpec> specs_;           // One for each register.
  std::vector<int> symbolic_type_indices_;  // For each register, its place in `symbolic_types_`, or -1.
  std::vector<TensorType> symbolic_types_;
  mutable bool has_run_ = false;
  std::vector<Prepared> prepared_;
  std::vector<int> written_by_kernels_;  // Inputs whose versions PyTorch does not increment by itself.
  std::optional<Device> gpu_;            // The first that it launches on.
  bool calls_pytorch_ = false;
};

}  // namespace fulmen::torch
