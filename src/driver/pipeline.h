#pragma once

#include "executors/executor.h"
#include "fusion/fuse.h"
#include "transforms/autodiff.h"
#include "transforms/pass_log.h"

namespace fulmen::driver {

// The passes that take an acquired trace to the forward and backward traces that are run.
class Pipeline {
 public:
  // `outputs` are the roots of the acquired trace's outputs, some of which lie inside composites.
  Pipeline(const Trace& acquired, const Values& outputs, ValueSet inputs_requiring_grad, Executors executors,
           std::optional<double> memory_budget);

  // Its last trace returns the outputs and then the values saved for backward.
  const PassLog& forward() const { return forward_; }

  // A backward pass for the given cotangents: one for each output, empty where there is none.
  struct Backward {
    PassLog log;                  // Its last trace takes the saved values and then the cotangents.
    std::vector<size_t> targets;  // The input that each result is the gradient of.
  };
  Backward backward(const Values& cotangents) const;

  // For each saved value, whether that backward pass reads it.
  std::vector<bool> saved_values_read(const Values& cotangents) const;

  // A number for each output, the same for those whose backward passes have an op in common.
  std::vector<size_t> output_groups() const { return connected_outputs(*claimed_, active_); }

  // A cotangent for each output that requires a gradient, laid out like that output.
  Values default_cotangents() const;

  // The acquired trace without mutation, as PyTorch would run it.
  const Trace& functional() const { return *functional_; }
  bool output_requires_grad(size_t output) const { return active_.contains(claimed_->outputs[output]); }
  bool is_differentiable() const { return is_differentiable_; }

 private:
  Trace fuse_losses(const Trace& trace, ValueSet sources) const;
  Trace augment(const Trace& trace);
  bool tunes_cublas() const;
  fusion::Machine machine() const;
  ValueSet sums_to_keep(const Trace& flat) const;
  void fuse(PassLog& log) const;

  Executors executors_;
  std::optional<double> memory_budget_;
  PassLog forward_;
  const Trace* functional_;
  const Trace* claimed_;
  ValueSet active_;
  bool is_differentiable_ = false;
  bool calls_backward_ = false;
  Values saved_;
  ValueSet saved_as_copies_;
};

Value make_cotangent(size_t output, TensorType type);

}  // namespace fulmen::driver
