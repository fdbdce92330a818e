#pragma once

#include "base/timings.h"
#include "driver/compile/pipeline.h"
#include "symbolic/assumptions.h"
#include "torch/modes.h"
#include "torch/recorder/users_ops.h"
#include "torch/runner/fitted_sizes.h"
#include "torch/runner/graphed_runner.h"

namespace fulmen::driver {

using torch::Tensors;
class Derivative;

// What runs the traces of one callable.
struct Backends {
  Executors executors;
  std::vector<torch::UsersPass> transforms;
  nb::object hooks;  // A weak reference to what users' passes need, or null.
  std::shared_ptr<torch::GraphPool> cuda_graphs = std::make_shared<torch::GraphPool>();
  std::optional<double> memory_budget;
  bool pads_caches = false;  // Keys and values after the last that a mask shows are zeros, which eager would not have.
  std::shared_ptr<Timings> timings = std::make_shared<Timings>();
  nb::object stand_in_for;  // Given the stages of a trace, None or what is to run it: see `GraphedRunner::hand_over`.
};

// Runs passes, which may trace PyTorch code and add to the assumptions.
template <class Passes>
auto under(Assumptions& assumptions, const Passes& passes) {
  torch::Modes current = torch::Modes::current();
  torch::Modes wanted = current.without_autocast().with_grad(true);
  wanted.inference = false;
  torch::ModeScope modes(current, wanted);
  Assumptions::Scope scope(&assumptions);
  assumptions.current_line = {};
  return passes();
}

// Whether some values make it raise an exception.
bool may_raise(const Op& op);

// One compiled trace.
class CompiledTrace {
 public:
  // If users' passes led to `acquired`, their traces are `earlier_traces`.
  CompiledTrace(const Trace& acquired, const Values& outputs, const Values& views,
                const ValueSet& inputs_requiring_grad, const Backends& backends, Assumptions assumptions,
                std::vector<PassLog::Entry> earlier_traces);

  // What the passes assumed about symbols, beyond what they were given.
  const std::vector<Condition>& conditions() const { return conditions_; }

  // Gives the outputs, with no history, and then the values saved for backward.
  Tensors run(Tensors inputs, const Numbers& numbers, const torch::Modes& current, bool in_inference_mode);
  size_t output_count() const { return pipeline_->functional().outputs.size(); }

  const Pipeline& pipeline() const { return *pipeline_; }

  // Null if no output requires a gradient.
  const std::shared_ptr<Derivative>& derivative() const { return derivative_; }

  bool is_random() const { return is_random_; }
  bool may_raise_after_drawing() const { return may_raise_after_drawing_; }

  // Whether running it on inputs that the program would never give it can have no effect, nor fail an assertion.
  bool is_harmless() const { return is_harmless_; }

  // Whether other ranks take part in its forward pass, which then cannot be repeated.
  bool communicates() const { return communicates_; }

  const torch::FittedSizes& fitted_sizes() const { return fitted_sizes_; }

  std::vector<PassLog::Entry> forward_traces() const;

  // Of the last backward pass, or of one for all outputs if none has run. Empty if there is no gradient.
  std::vector<PassLog::Entry> backward_traces() const;
  bool has_run_backward() const;

 private:
  std::shared_ptr<const Pipeline> pipeline_;
  torch::GraphedRunner forward_;
  std::vector<PassLog::Entry> earlier_traces_;
  std::vector<Condition> conditions_;
  torch::FittedSizes fitted_sizes_;
  std::shared_ptr<Derivative> derivative_;
  bool is_random_ = false;
  bool may_raise_after_drawing_ = false;
  bool is_harmless_ = false;
  bool communicates_ = false;
};

}  // namespace fulmen::driver
