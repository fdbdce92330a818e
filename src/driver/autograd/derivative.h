#pragma once

#include "driver/compile/compiled_trace.h"
#include "passes/autodiff/recovery.h"
#include "passes/autodiff/replay_sources.h"
#include "runtime/autograd_nodes.h"

namespace fulmen::driver {

// What all calls of a graph share for backward: the plan of its autograd nodes, what they keep, and the compiled
// passes.
class Derivative {
 public:
  Derivative(std::shared_ptr<const Pipeline> pipeline, const Backends& backends, Assumptions assumptions);

  const AutogradPartition& partition() const { return pipeline_->partition(); }

  // A backward pass that is a CUDA graph cannot pause, so it has no nodes for stretches.
  const std::vector<NodePlan>& nodes() const { return replays_cuda_graph_ ? whole_nodes_ : stretched_nodes_; }
  bool has_stretches() const { return has_stretches_; }

  // A tensor that a call keeps. The saved values come first, and then the inputs that only a replay reads.
  struct Kept {
    Value value;
    std::optional<size_t> input;  // If it is that very tensor.
    bool is_output = false;
    bool is_watched = false;
    std::optional<torch::TensorSpec> spec;  // Of a saved input, whose `data` the caller may replace.
  };
  const std::vector<Kept>& kept() const { return kept_; }
  size_t saved_count() const { return pipeline_->saved().values.size(); }
  const std::vector<SavedUse>& saved_uses();

  // Those of all parts, and those that cannot run again once backward has freed their saved values.
  const IndexSet& steps() const { return steps_; }
  const IndexSet& saving_steps() const { return saving_steps_; }

  // If autograd wants the gradients of all these inputs, asking about the others is unlikely to save any work.
  const IndexSet& telling_inputs() const { return telling_inputs_; }
  bool calls_library() const { return calls_library_; }

  // Whether other stages of a pipeline wait for gradients, whichever of them this rank's backward pass wants.
  bool sends_messages() const { return sends_messages_; }

  struct Variant {
    BackwardScope scope;
    Values cotangents;  // For each port. Empty where there is none.
    std::vector<Condition> conditions;
    Pipeline::Backward compiled;
    torch::GraphedRunner runner;
    bool is_deterministic = false;  // PyTorch's setting, which decides whether it may use atomics.
    bool has_saving_steps = false;
    IndexSet reads;                        // Among the saved values.
    std::optional<Milestones> milestones;  // If it can pause.
    torch::FittedSizes fitted_sizes;
  };

  // Whether the ops of backward give the sizes that were extrapolated for them.
  bool has_right_sizes(const Numbers& numbers) const;

  // Compiles it on first use, which may add to `numbers`.
  Variant& variant_for(const BackwardScope& scope, const Tensors& cotangents, Numbers& numbers);
  bool would_be_cuda_graph(Numbers numbers) const;  // Judged by the last variant.
  void note_cuda_graph(bool is_replayed) { replays_cuda_graph_ = is_replayed; }

  // The trace as PyTorch would run it. Its inputs and results are the same ports as in `partition()`.
  struct Replayable {
    AutogradPartition partition;
    std::vector<std::optional<size_t>> twins;  // For each of its parts, the one of `partition()` with the same results.
  };
  const Replayable& replayable();
  bool has_replayed() const { return replayable_.has_value(); }
  const ReplaySources& replay_sources() const { return replay_sources_; }
  const std::vector<OutputMaker>& output_makers() const { return output_makers_; }
  const Recovery& recovery();

  // The backward of one op of the replayable trace, in ops that PyTorch can differentiate. `forward` has the op, its
  // distinct operands and those of its results that get a gradient. It may add to `numbers`.
  struct Formula {
    Trace forward, backward;
  };
  Formula formula_of(const OpRef& op, Numbers& numbers);

  std::vector<PassLog::Entry> traces() const;
  bool has_run() const { return last_variant_ != nullptr; }

 private:
  void list_kept();
  void choose_telling_inputs();
  Assumptions assumptions_for(Numbers& numbers) const;
  Values cotangent_values(const Tensors& cotangents) const;
  Variant& compile(const BackwardScope& scope, Values cotangents, Numbers& numbers);

  std::shared_ptr<const Pipeline> pipeline_;
  std::shared_ptr<torch::GraphPool> cuda_graphs_;
  std::shared_ptr<Timings> timings_;
  nb::object stand_in_for_;
  Assumptions assumptions_;
  torch::FittedSizes fitted_sizes_;
  ReplaySources replay_sources_;
  std::vector<OutputMaker> output_makers_;
  std::optional<Replayable> replayable_;
  std::optional<Recovery> recovery_;
  std::vector<NodePlan> whole_nodes_, stretched_nodes_;
  bool has_stretches_ = false;
  bool replays_cuda_graph_ = false;
  std::vector<Kept> kept_;
  std::optional<std::vector<SavedUse>> saved_uses_;
  IndexSet steps_, saving_steps_;
  IndexSet telling_inputs_;
  bool calls_library_ = false;
  bool sends_messages_ = false;
  std::vector<std::unique_ptr<Variant>> variants_;
  const Variant* last_variant_ = nullptr;
};

}  // namespace fulmen::driver
