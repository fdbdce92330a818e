#include "driver/graph.h"

#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "base/progress.h"
#include "fusion/fuse.h"
#include "ops/collectives.h"
#include "ops/prims.h"
#include "runtime/graph_analysis.h"
#include "torch/arguments.h"
#include "torch/extrapolate.h"
#include "transforms/aliases.h"
#include "transforms/dce.h"
#include "transforms/flatten.h"

namespace fulmen::driver {

using torch::Modes;
using torch::ModeScope;

namespace {

// Backward repeats some of the passes, and must find the same values. So they run until they pin no more sizes.
Pipeline settled_pipeline(const Trace& acquired, const Values& outputs, const ValueSet& inputs_requiring_grad,
                          const Backends& backends, Assumptions& assumptions) {
  while (true) {
    size_t eliminated = assumptions.eliminated_count();
    Pipeline pipeline = under(assumptions, [&] {
      return Pipeline(acquired, outputs, inputs_requiring_grad, backends.executors, backends.memory_budget);
    });
    if (assumptions.eliminated_count() == eliminated) return pipeline;
  }
}

// Backward takes the saved values, which follow forward's own outputs, and then the cotangents.
std::vector<bool> find_temporaries(const Trace& forward, size_t output_count, const Trace& backward) {
  Aliases aliases(forward);
  ValueSet inputs(forward.inputs.begin(), forward.inputs.end());
  std::vector<bool> is_temporary(backward.inputs.size(), true);
  for (size_t i = output_count; i < forward.outputs.size(); ++i)
    is_temporary.at(i - output_count) = !inputs.contains(aliases.root(forward.outputs[i]));
  return is_temporary;
}

}  // namespace

Graph::Graph(const Trace& acquired, const Values& outputs, const ValueSet& inputs_requiring_grad,
             const Backends& backends, Assumptions assumptions, std::vector<PassLog::Entry> history)
    : cuda_graphs_(backends.cuda_graphs),
      timings_(backends.timings),
      stand_in_for_(backends.stand_in_for),
      assumptions_(std::move(assumptions)),
      pipeline_(settled_pipeline(acquired, outputs, inputs_requiring_grad, backends, assumptions_)),
      forward_(pipeline_.forward().last(), cuda_graphs_),
      history_(std::move(history)),
      conditions_(assumptions_.take_conditions()) {
  forward_.hand_over(stand_in_for_(forward_traces()));
  for (size_t i = 0; i < acquired.inputs.size(); ++i) {
    if (inputs_requiring_grad.contains(acquired.inputs[i])) differentiable_inputs_.push_back(i);
  }
  if (pipeline_.is_differentiable()) {
    output_groups_ = pipeline_.output_groups();
    stretches_ = divide_into_stretches(pipeline_.functional(), differentiable_inputs_);
  }
  is_harmless_ = !pipeline_.is_differentiable();  // Saving a tensor may call the user's hook.
  for (const OpRef& op : pipeline_.forward().last().ops) {
    is_random_ |= op->has(kRandom);
    communicates_ |= collectives::communicates(*op);
    is_harmless_ &= accepts_any_values(*op);
    if (fusion::writes_early(*op)) early_write_device_ = op->result().device();
  }
}

Tensors Graph::run(Tensors inputs, const Numbers& numbers, const Modes& current, bool in_inference_mode) {
  Modes wanted = forward_.calls_pytorch() ? current.without_autocast().with_grad(false) : current;
  wanted.inference = in_inference_mode;
  wanted.grad |= pipeline_.is_differentiable();
  ModeScope scope(current, wanted);
  if (!pipeline_.is_differentiable()) return forward(std::move(inputs), numbers);

  static nb::handle apply = torch::api("apply_graph");
  static nb::handle apply_in_stretches = torch::api("apply_graph_in_stretches");
  nb::bytes packed(numbers.data(), numbers.size() * sizeof(int64_t));
  if (stretches_.size() > 1 && !replays_backward_)
    return torch::leaves(apply_in_stretches(shared_from_this(), torch::to_list(inputs), packed));
  nb::list tracked;
  for (size_t input : differentiable_inputs_) tracked.append(inputs[input]);
  return torch::leaves(apply(shared_from_this(), torch::to_list(inputs), packed, *tracked));
}

// A cotangent whose strides do not follow from its symbolic sizes is copied.
Values Graph::cotangent_values(const Tensors& cotangents) const {
  Values values(cotangents.size());
  for (size_t i = 0; i < cotangents.size(); ++i) {
    if (!cotangents[i].is_valid() || !output_requires_grad(i)) continue;
    TensorType actual = torch::type_of(cotangents[i]);
    TensorType type{actual.dtype, actual.device, pipeline_.functional().outputs[i].sizes()};
    bool is_explained = true;
    type.strides = torch::explain_strides(type.sizes, actual, [&](int dim) {
      is_explained = false;
      return actual.strides[dim];
    });
    if (!is_explained && torch::is_symbolic(type)) type.strides = dense_strides(type.sizes, memory_order(actual));
    values[i] = make_cotangent(i, type);
  }
  return values;
}

std::shared_ptr<Graph::Variant> Graph::variant_for(const Tensors& cotangents, Numbers& numbers) {
  Values values = cotangent_values(cotangents);
  auto is_alike = [&](const Value& a, const Value& b) {
    if (!a || !b) return !a && !b;
    return same_layout(torch::evaluate(a.type(), numbers), torch::evaluate(b.type(), numbers));
  };
  auto holds = [&](const Condition& condition) { return condition.check(numbers); };
  for (const auto& variant : variants_) {
    if (std::ranges::equal(variant->cotangents, values, is_alike) && std::ranges::all_of(variant->conditions, holds))
      return variant;
  }
  Progress progress;
  Timed timed("", timings_.get());
  Assumptions assumptions = assumptions_;
  numbers.resize(assumptions.numbers().size());
  assumptions.set_numbers(numbers);
  Pipeline::Backward compiled = under(assumptions, [&] { return pipeline_.backward(values); });
  numbers = assumptions.numbers();
  torch::GraphedRunner runner(compiled.log.last(), cuda_graphs_,
                              find_temporaries(pipeline_.forward().last(), output_count(), compiled.log.last()));
  runner.hand_over(stand_in_for_(compiled.log.traces()));
  return variants_.emplace_back(
      new Variant{std::move(values), assumptions.take_conditions(), std::move(compiled), std::move(runner)});
}

// Adds the cotangents to the saved values.
Graph::Variant& Graph::prepare_backward(Tensors& arguments, const Tensors& cotangents, Numbers& numbers) {
  last_variant_ = variant_for(cotangents, numbers);
  for (size_t i = 0; i < cotangents.size(); ++i) {
    if (last_variant_->cotangents[i]) arguments.push_back(cotangents[i]);
  }
  return *last_variant_;
}

Tensors Graph::by_input(const Variant& variant, Tensors results) const {
  Tensors gradients(pipeline_.functional().inputs.size());
  for (size_t i = 0; i < results.size(); ++i) gradients[variant.compiled.targets[i]] = std::move(results[i]);
  return gradients;
}

Tensors Graph::backward(Tensors saved, const Tensors& cotangents, Numbers numbers) {
  Variant& variant = prepare_backward(saved, cotangents, numbers);
  Modes current = Modes::current();
  ModeScope scope(current, current.without_autocast());
  std::optional<Tensors> results = variant.runner.replay(saved, numbers);
  replays_backward_ = results.has_value();
  return by_input(variant, results ? *std::move(results) : variant.runner.plain().run(std::move(saved), numbers));
}

std::unique_ptr<BackwardPass> Graph::start_backward(Tensors saved, const Tensors& cotangents, Numbers numbers) {
  Variant& variant = prepare_backward(saved, cotangents, numbers);
  Modes current = Modes::current();
  ModeScope scope(current, current.without_autocast());
  std::optional<Tensors> results = variant.runner.replay(saved, numbers);
  replays_backward_ = results.has_value();
  if (results) return std::make_unique<BackwardPass>(by_input(variant, *std::move(results)));
  const torch::PlanRunner& runner = variant.runner.plain();
  if (!variant.milestones)
    variant.milestones =
        find_milestones(pipeline_.forward().last(), output_count(), runner.plan(), variant.compiled.targets);
  return std::make_unique<BackwardPass>(shared_from_this(), runner, *variant.milestones, std::move(saved),
                                        std::move(numbers));
}

const std::vector<bool>& Graph::saved_values_read(const std::vector<bool>& outputs) {
  if (auto known = saved_values_read_.find(outputs); known != saved_values_read_.end()) return known->second;
  Assumptions assumptions = assumptions_;
  return saved_values_read_[outputs] = under(assumptions, [&] {
           Values cotangents = pipeline_.default_cotangents();
           for (size_t i = 0; i < cotangents.size(); ++i) {
             if (!outputs.at(i)) cotangents[i] = {};
           }
           return pipeline_.saved_values_read(cotangents);
         });
}

std::vector<PassLog::Entry> Graph::forward_traces() const {
  std::vector<PassLog::Entry> traces = history_;
  const std::vector<PassLog::Entry>& own = pipeline_.forward().traces();
  traces.insert(traces.end(), own.begin() + (history_.empty() ? 0 : 1), own.end());
  return traces;
}

std::vector<PassLog::Entry> Graph::backward_traces() {
  if (!pipeline_.is_differentiable()) return {};
  if (last_variant_) return last_variant_->compiled.log.traces();
  Assumptions assumptions = assumptions_;
  return under(assumptions, [&] { return pipeline_.backward(pipeline_.default_cotangents()).log.traces(); });
}

Tensors Graph::replay(const Tensors& inputs, const Numbers& numbers) const {
  Trace trace = flatten(pipeline_.functional(), [](const Op& op) { return static_cast<bool>(op.info->derivative); });
  ValueMap<nb::object> tensors;
  for (size_t i = 0; i < inputs.size(); ++i) tensors[trace.inputs[i]] = inputs[i];
  std::erase_if(trace.ops, [&](const OpRef& op) {
    if (op->is(prims::kWrite)) tensors.erase(op->args[0].tensor());
    return op->is(prims::kWrite);
  });
  auto tensor = [&](const Value& value) -> nb::handle {
    auto found = tensors.find(value);
    if (found != tensors.end()) return found->second;
    throw std::runtime_error(
        cat("cannot differentiate twice through compiled code that reads and then overwrites ", value.name()));
  };
  Modes current = Modes::current();
  for (const OpRef& op : eliminate_dead_code(trace).ops) {
    ModeScope scope(current, current.without_autocast().with_grad(!op->no_grad));
    Values operands = op->args.tensors();
    Tensors results =
        torch::results_of(*op, torch::PreparedCall(op)([&](size_t i) { return tensor(operands[i]); }, numbers));
    for (size_t i = 0; i < results.size(); ++i) tensors[op->results[i]] = results[i];
  }
  Tensors outputs;
  for (const Value& output : trace.outputs) outputs.push_back(nb::borrow(tensor(output)));
  return outputs;
}

}  // namespace fulmen::driver
