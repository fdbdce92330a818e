#include "driver/autograd/derivative.h"

#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include "base/progress.h"
#include "ops/collectives.h"
#include "ops/prims.h"
#include "passes/aliases.h"
#include "passes/autodiff/history.h"
#include "passes/simplify/dce.h"
#include "torch/bridge.h"
#include "torch/recorder/expansion.h"
#include "torch/recorder/extrapolate.h"

namespace fulmen::driver {
namespace {

ValueSet saved_set(const Pipeline& pipeline) {
  return {pipeline.saved().values.begin(), pipeline.saved().values.end()};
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

IndexSet inputs_read(const Trace& trace, size_t count) {
  ValueSet used(trace.outputs.begin(), trace.outputs.end());
  for (const OpRef& op : trace.ops) {
    for (const Value& operand : op->args.tensors()) used.insert(operand);
  }
  IndexSet read;
  for (size_t i = 0; i < count; ++i) {
    if (used.contains(trace.inputs[i])) read.push_back(i);
  }
  return read;
}

std::vector<size_t> inputs_with_gradients(const AutogradPartition& partition) {
  IndexSet inputs;
  for (const AutogradPartition::Part& part : partition.parts) {
    for (size_t port : part.reads) {
      if (partition.is_input(port)) insert(inputs, port);
    }
  }
  return inputs;
}

}  // namespace

Derivative::Derivative(std::shared_ptr<const Pipeline> pipeline, const Backends& backends, Assumptions assumptions)
    : pipeline_(std::move(pipeline)),
      cuda_graphs_(backends.cuda_graphs),
      timings_(backends.timings),
      stand_in_for_(backends.stand_in_for),
      assumptions_(std::move(assumptions)),
      fitted_sizes_(pipeline_->planned_backward(), assumptions_.numbers()),
      replay_sources_(open_for_autodiff(pipeline_->functional()), pipeline_->functional_active(),
                      saved_set(*pipeline_)),
      output_makers_(find_output_makers(pipeline_->functional(), pipeline_->functional_active())),
      whole_nodes_(plan_autograd_nodes(partition(), {})) {
  Stretches stretches = divide_into_stretches(pipeline_->functional(), inputs_with_gradients(partition()));
  has_stretches_ = stretches.size() > 1;
  stretched_nodes_ = plan_autograd_nodes(partition(), stretches);
  for (const AutogradPartition::Part& part : partition().parts) unite(steps_, part.steps);
  saving_steps_ = steps_;
  std::erase_if(saving_steps_, [&](size_t step) { return saves_nothing(*partition().opened.ops[step]); });
  calls_library_ =
      std::ranges::any_of(pipeline_->forward().last().ops, [](const OpRef& op) { return op->is(Family::kLibrary); });
  sends_messages_ = std::ranges::any_of(pipeline_->forward().last().ops, [](const OpRef& op) {
    return collectives::communicates(*op) && !op->is(collectives::kAgree);
  });
  list_kept();
  choose_telling_inputs();
}

void Derivative::list_kept() {
  const Trace& forward = pipeline_->forward().last();
  ValueMap<size_t> inputs;
  for (const Value& input : forward.inputs) inputs.emplace(input, inputs.size());
  auto first_saved = forward.outputs.end() - static_cast<ptrdiff_t>(saved_count());
  ValueSet outputs(forward.outputs.begin(), first_saved);
  for (const Value& value : pipeline_->saved().values) {
    const Value& returned = *first_saved++;
    Kept& kept = kept_.emplace_back(Kept{.value = value, .is_output = outputs.contains(returned)});
    if (!inputs.contains(returned)) continue;
    kept.input = inputs.at(returned);
    kept.spec.emplace(returned.type());
  }
  for (const auto& [value, place] : pipeline_->saved().watched) kept_[place].is_watched = true;

  const Trace& functional = pipeline_->functional();
  ValueSet unavailable = saved_set(*pipeline_);
  for (const OpRef& op : functional.ops) {
    if (op->is(prims::kWrite)) unavailable.insert(op->args[0].tensor());
  }
  ValueMap<Value> finals;
  for (const auto& [contents, input] : replay_sources_.finals) finals[input] = contents;
  for (size_t i = 0; i < functional.inputs.size(); ++i) {
    const Value& input = functional.inputs[i];
    if (replay_sources_.values.contains(input) && !unavailable.contains(input)) kept_.push_back({input, i});
    if (replay_sources_.values.contains(finals[input])) kept_.push_back({finals[input], i});
  }
}

// Beside the leading inputs, the largest of the others, which is likely to be a weight.
void Derivative::choose_telling_inputs() {
  telling_inputs_ = leading_inputs(partition());
  std::vector<size_t> others = inputs_with_gradients(partition());
  std::erase_if(others, [&](size_t input) { return contains(telling_inputs_, input); });
  auto elements = [&](size_t input) { return partition().ports[input].numel().estimate(); };
  Assumptions::Scope scope(&assumptions_);
  if (!others.empty()) insert(telling_inputs_, std::ranges::max(others, {}, elements));
}

const std::vector<SavedUse>& Derivative::saved_uses() {
  if (!saved_uses_) {
    Assumptions assumptions = assumptions_;
    std::vector<SavedUse> found = under(assumptions, [&] { return pipeline_->find_saved_uses(); });
    if (!saved_uses_) saved_uses_ = std::move(found);  // Another thread may have been quicker.
  }
  return *saved_uses_;
}

const Derivative::Replayable& Derivative::replayable() {
  if (replayable_) return *replayable_;
  if (pipeline_->has_retyped_saved_values())
    throw std::runtime_error(
        "a transform has changed the types of the saved tensors, so only the backward pass that it also changed can "
        "run, which rules out create_graph=True and batched gradients");
  Values views = pipeline_->functional_views();
  for (size_t i = 0; i < views.size(); ++i) {
    if (!partition().ports[partition().first_view + i]) views[i] = {};
  }
  Assumptions assumptions = assumptions_;
  Replayable made{under(
      assumptions, [&] { return AutogradPartition(pipeline_->functional(), views, pipeline_->functional_active()); })};
  std::map<IndexSet, size_t> by_results;
  for (const AutogradPartition::Part& part : partition().parts) by_results.emplace(part.results, by_results.size());
  for (const AutogradPartition::Part& part : made.partition.parts) {
    auto twin = by_results.find(part.results);
    made.twins.push_back(twin == by_results.end() ? std::nullopt : std::optional(twin->second));
  }
  return replayable_.emplace(std::move(made));
}

const Recovery& Derivative::recovery() {
  if (!recovery_) {
    Assumptions assumptions = assumptions_;
    Recovery made = under(assumptions, [&] { return Recovery(pipeline_->claimed()); });
    if (!recovery_) recovery_ = std::move(made);
  }
  return *recovery_;
}

Derivative::Formula Derivative::formula_of(const OpRef& op, Numbers& numbers) {
  const ValueSet& active = pipeline_->functional_active();
  Trace forward{.ops = {op}, .next_name = pipeline_->functional().next_name};
  for (const Value& operand : op->args.tensors()) {
    if (std::ranges::count(forward.inputs, operand) == 0) forward.inputs.push_back(operand);
  }
  const ValueSet& reached = replayable().partition.reached;
  std::ranges::copy_if(op->results, std::back_inserter(forward.outputs),
                       [&](const Value& result) { return op->results.size() == 1 || reached.contains(result); });
  Assumptions assumptions = assumptions_for(numbers);
  Trace backward = under(assumptions, [&] {
    return open_for_autodiff(differentiate_alone(forward, active, torch::trace_composable_formula));
  });
  numbers = assumptions.numbers();
  return {std::move(forward), eliminate_dead_code(backward)};
}

Assumptions Derivative::assumptions_for(Numbers& numbers) const {
  Assumptions assumptions = assumptions_;
  numbers.resize(assumptions.numbers().size());
  assumptions.set_numbers(numbers);
  return assumptions;
}

// A cotangent whose strides do not follow from its symbolic sizes is copied.
Values Derivative::cotangent_values(const Tensors& cotangents) const {
  Values values(cotangents.size());
  for (size_t port = partition().first_output; port < cotangents.size(); ++port) {
    if (!cotangents[port].is_valid()) continue;
    TensorType actual = torch::type_of(cotangents[port]);
    TensorType type{actual.dtype, actual.device, partition().ports[port].sizes()};
    bool is_explained = true;
    type.strides = torch::explain_strides(type.sizes, actual, [&](int dim) {
      is_explained = false;
      return actual.strides[dim];
    });
    if (!is_explained && is_symbolic(type)) type.strides = dense_strides(type.sizes, memory_order(actual));
    values[port] = make_cotangent(port - partition().first_output, type);
  }
  return values;
}

bool Derivative::has_right_sizes(const Numbers& numbers) const {
  // By index, since a meta kernel may let another thread add a variant.
  for (size_t i = 0; i < variants_.size(); ++i) {
    const Variant& variant = *variants_[i];
    if (variant.fitted_sizes.is_empty()) continue;
    Numbers extended = numbers;
    auto holds = [&](const Condition& condition) { return condition.check(extended); };
    if (std::ranges::all_of(variant.conditions, holds) && !variant.fitted_sizes.hold(extended)) return false;
  }
  return fitted_sizes_.hold(numbers);
}

bool Derivative::would_be_cuda_graph(Numbers numbers) const {
  auto holds = [&](const Condition& condition) { return condition.check(numbers); };
  return last_variant_ != nullptr && std::ranges::all_of(last_variant_->conditions, holds) &&
         last_variant_->runner.would_capture(numbers);
}

Derivative::Variant& Derivative::variant_for(const BackwardScope& scope, const Tensors& cotangents, Numbers& numbers) {
  Values values = cotangent_values(cotangents);
  auto is_alike = [&](const Value& a, const Value& b) {
    if (!a || !b) return !a && !b;
    return same_layout(torch::evaluate(a.type(), numbers), torch::evaluate(b.type(), numbers));
  };
  auto holds = [&](const Condition& condition) { return condition.check(numbers); };
  bool is_deterministic = torch::bridge().is_deterministic();
  auto known = std::ranges::find_if(variants_, [&](const auto& variant) {
    return variant->scope == scope && variant->is_deterministic == is_deterministic &&
           std::ranges::equal(variant->cotangents, values, is_alike) && std::ranges::all_of(variant->conditions, holds);
  });
  Variant& variant = known != variants_.end() ? **known : compile(scope, std::move(values), numbers);
  last_variant_ = &variant;
  return variant;
}

Derivative::Variant& Derivative::compile(const BackwardScope& scope, Values cotangents, Numbers& numbers) {
  Progress progress;
  Timed timed("", timings_.get());
  Assumptions assumptions = assumptions_for(numbers);
  Pipeline::Backward compiled = under(assumptions, [&] { return pipeline_->backward(scope, cotangents); });
  numbers = assumptions.numbers();
  const Trace& forward = pipeline_->forward().last();
  const Trace& backward = compiled.log.last();
  size_t output_count = forward.outputs.size() - saved_count();
  torch::GraphedRunner runner(backward, cuda_graphs_, find_temporaries(forward, output_count, backward));
  runner.hand_over(stand_in_for_(compiled.log.traces()));
  auto variant = std::make_unique<Variant>(
      Variant{scope, std::move(cotangents), assumptions.take_conditions(), std::move(compiled), std::move(runner)});
  variant->is_deterministic = torch::bridge().is_deterministic();
  variant->has_saving_steps =
      std::ranges::any_of(variant->compiled.steps, [&](size_t step) { return contains(saving_steps_, step); });
  variant->reads = inputs_read(backward, saved_count());
  const std::vector<size_t>& targets = variant->compiled.targets;
  if (has_stretches_ && std::ranges::all_of(targets, [&](size_t port) { return partition().is_input(port); }))
    variant->milestones = find_milestones(forward, output_count, variant->runner.plain().plan(), targets);
  return *variants_.emplace_back(std::move(variant));
}

std::vector<PassLog::Entry> Derivative::traces() const {
  if (last_variant_ != nullptr) return last_variant_->compiled.log.traces();
  BackwardScope whole{.parts = std::vector<bool>(partition().parts.size(), true)};
  Assumptions assumptions = assumptions_;
  return under(assumptions, [&] {
    Values cotangents(partition().first_output);
    std::ranges::copy(pipeline_->default_cotangents(), std::back_inserter(cotangents));
    return pipeline_->backward(whole, cotangents).log.traces();
  });
}

}  // namespace fulmen::driver
