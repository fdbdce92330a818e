#pragma once

#include <map>

#include "base/timings.h"
#include "driver/backward_pass.h"
#include "driver/pipeline.h"
#include "symbolic/assumptions.h"
#include "torch/graphed_runner.h"
#include "torch/modes.h"
#include "torch/users_ops.h"

namespace fulmen::driver {

using torch::Tensors;

// What runs the traces of one callable.
struct Backends {
  Executors executors;
  std::vector<torch::UsersPass> transforms;
  nb::object hooks;  // A weak reference to what users' passes need, or null.
  std::shared_ptr<torch::GraphPool> cuda_graphs = std::make_shared<torch::GraphPool>();
  std::optional<double> memory_budget;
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

// One compiled trace, which joins PyTorch's autograd as one node, or as a chain with a node for each stretch.
class Graph : public std::enable_shared_from_this<Graph> {
 public:
  // If users' passes led to `acquired`, their traces are its `history`.
  Graph(const Trace& acquired, const Values& outputs, const ValueSet& inputs_requiring_grad, const Backends& backends,
        Assumptions assumptions, std::vector<PassLog::Entry> history);

  // What the passes assumed about symbols, beyond what they were given.
  const std::vector<Condition>& conditions() const { return conditions_; }

  Tensors run(Tensors inputs, const Numbers& numbers, const torch::Modes& current, bool in_inference_mode);

  bool is_random() const { return is_random_; }

  // Whether running it on inputs that the program would never give it can have no effect, nor fail an assertion.
  bool is_harmless() const { return is_harmless_; }

  // Whether other ranks take part in its forward pass, which then cannot be repeated.
  bool communicates() const { return communicates_; }

  // Where it writes to an input before its last op, and so may fail afterwards.
  std::optional<Device> early_write_device() const { return early_write_device_; }

  std::vector<PassLog::Entry> forward_traces() const;

  // Of the last backward pass, or of one for all outputs if none has run. Empty if there is no gradient.
  std::vector<PassLog::Entry> backward_traces();
  bool has_run_backward() const { return last_variant_ != nullptr; }

  // For the autograd node.
  Tensors forward(Tensors inputs, const Numbers& numbers) { return forward_.run(std::move(inputs), numbers); }
  size_t output_count() const { return pipeline_.functional().outputs.size(); }
  bool output_requires_grad(size_t output) const { return pipeline_.output_requires_grad(output); }
  const std::vector<size_t>& differentiable_inputs() const { return differentiable_inputs_; }

  const std::vector<size_t>& output_groups() const { return output_groups_; }

  // For each saved value, whether the backward passes of these outputs read it.
  const std::vector<bool>& saved_values_read(const std::vector<bool>& outputs);

  // The gradient of each input, null where there is none. Null cotangents are zero.
  Tensors backward(Tensors saved, const Tensors& cotangents, Numbers numbers);

  // The same, with the gradients to be asked for a stretch at a time.
  std::unique_ptr<BackwardPass> start_backward(Tensors saved, const Tensors& cotangents, Numbers numbers);
  const Stretches& stretches() const { return stretches_; }

  // Runs the trace op by op under PyTorch's autograd, leaving out its writes.
  Tensors replay(const Tensors& inputs, const Numbers& numbers) const;

 private:
  struct Variant {
    Values cotangents;  // Empty where there is none.
    std::vector<Condition> conditions;
    Pipeline::Backward compiled;
    torch::GraphedRunner runner;
    std::optional<Milestones> milestones;
  };

  std::shared_ptr<Variant> variant_for(const Tensors& cotangents, Numbers& numbers);
  Values cotangent_values(const Tensors& cotangents) const;
  Variant& prepare_backward(Tensors& arguments, const Tensors& cotangents, Numbers& numbers);
  Tensors by_input(const Variant& variant, Tensors results) const;

  std::shared_ptr<torch::GraphPool> cuda_graphs_;
  std::shared_ptr<Timings> timings_;
  nb::object stand_in_for_;
  Assumptions assumptions_;
  Pipeline pipeline_;
  torch::GraphedRunner forward_;
  std::vector<PassLog::Entry> history_;
  std::vector<Condition> conditions_;
  std::vector<size_t> differentiable_inputs_;
  std::vector<size_t> output_groups_;
  Stretches stretches_;
  bool replays_backward_ = false;  // As a CUDA graph, which cannot pause.
  std::map<std::vector<bool>, std::vector<bool>> saved_values_read_;
  bool is_random_ = false;
  bool is_harmless_ = false;
  bool communicates_ = false;
  std::optional<Device> early_write_device_;
  std::vector<std::shared_ptr<Variant>> variants_;  // One for each pattern of cotangents seen.
  std::shared_ptr<Variant> last_variant_;
};

}  // namespace fulmen::driver
