#pragma once

#include "executors/executor.h"
#include "kernels/template.h"
#include "passes/autodiff/autodiff.h"
#include "passes/autodiff/saved_uses.h"
#include "passes/memory/remat.h"
#include "passes/pass_log.h"

namespace fulmen::driver {

// The passes that take an acquired trace to the forward and backward traces that are run.
class Pipeline {
 public:
  // `outputs` are the roots of the acquired trace's outputs, some of which lie inside composites. `views` are the rest.
  Pipeline(const Trace& acquired, const Values& outputs, const Values& views, ValueSet inputs_requiring_grad,
           Executors executors, std::optional<double> memory_budget, bool pads_caches);

  // Its last trace returns the outputs and then the values saved for backward.
  const PassLog& forward() const { return forward_; }

  // These need `is_differentiable()`.
  const AutogradPartition& partition() const { return *partition_; }
  const SavedValues& saved() const { return saved_; }
  std::vector<SavedUse> find_saved_uses() const;
  bool has_retyped_saved_values() const { return has_retyped_saved_values_; }       // By a user's pass.
  const std::vector<OpRef>& planned_backward() const { return planned_backward_; }  // The saved values serve these ops.

  // A backward pass for the given cotangents: one for each port, empty where there is none.
  struct Backward {
    PassLog log;                  // Its last trace takes the saved values and then the cotangents.
    std::vector<size_t> targets;  // The port that each result is the gradient of.
    IndexSet steps;               // Those of the partition that it goes through.
  };
  Backward backward(const BackwardScope& scope, const Values& cotangents) const;

  // A cotangent for each output that requires a gradient, laid out like that output.
  Values default_cotangents() const;

  // The acquired trace without mutation, as PyTorch would run it.
  const Trace& functional() const { return *functional_; }
  const Trace& claimed() const { return *claimed_; }  // What runs in its place, before autodiff.
  const Values& functional_views() const { return functional_views_; }
  const ValueSet& functional_active() const { return functional_active_; }
  bool is_differentiable() const { return is_differentiable_; }

 private:
  void settle_attention(ValueSet sources, bool pads_caches);
  Trace fuse_losses(const Trace& trace, ValueSet sources) const;
  const Trace& apply_keeping_views(std::string_view name, const std::function<Trace(const Trace&)>& pass);
  Trace augment(const Trace& trace);
  void save_for_replay(const ValueSet& read);
  bool tunes_cublas() const;
  kernels::Options kernel_options(const Trace& flat) const;
  ValueSet sums_to_keep(const Trace& flat) const;
  void fuse(PassLog& log) const;
  void run_users_passes(PassLog& log, bool follows_fusion) const;
  void finish_backward(PassLog& log) const;
  Values saved_outputs() const;

  Executors executors_;
  std::optional<double> memory_budget_;
  PassLog forward_;
  const Trace* functional_;
  const Trace* claimed_;
  Values views_;  // As the passes have renamed them.
  Values functional_views_;
  ValueSet functional_active_;
  ValueSet active_;
  std::shared_ptr<const AutogradPartition> partition_;
  bool is_differentiable_ = false;
  bool calls_backward_ = false;
  bool has_retyped_saved_values_ = false;
  SavedValues saved_;
  Values fused_saved_;  // As forward returned them before the users' last passes.
  std::vector<OpRef> planned_backward_;
  ValueSet saved_as_copies_;
};

Value make_cotangent(size_t output, TensorType type);

}  // namespace fulmen::driver
