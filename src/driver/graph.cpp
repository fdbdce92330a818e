#include "driver/graph.h"

#include <nanobind/stl/shared_ptr.h>

#include <algorithm>

#include "ops/prims.h"
#include "torch/arguments.h"
#include "transforms/dce.h"
#include "transforms/flatten.h"

namespace fulmen::driver {

using torch::Modes;
using torch::ModeScope;

Modes compilation_modes(const Modes& current) {
  Modes modes = current.without_autocast().with_grad(true);
  modes.inference = false;
  return modes;
}

Graph::Graph(const Trace& acquired, const Values& outputs, const ValueSet& inputs_requiring_grad,
             const Executors& executors)
    : pipeline_(acquired, outputs, inputs_requiring_grad, executors), forward_(pipeline_.forward().last()) {
  for (size_t i = 0; i < acquired.inputs.size(); ++i) {
    if (inputs_requiring_grad.contains(acquired.inputs[i])) differentiable_inputs_.push_back(i);
  }
  if (pipeline_.is_differentiable()) output_groups_ = pipeline_.output_groups();
  for (const OpRef& op : pipeline_.forward().last().ops) {
    is_random_ |= op->has(kRandom);
    if (op->has(kWrites) && !op->is(prims::kWrite)) early_write_device_ = op->result().device();
  }
}

Tensors Graph::run(Tensors inputs, const Modes& current, bool in_inference_mode) {
  Modes wanted = forward_.calls_pytorch() ? current.without_autocast().with_grad(false) : current;
  wanted.inference = in_inference_mode;
  wanted.grad |= pipeline_.is_differentiable();
  ModeScope scope(current, wanted);
  if (!pipeline_.is_differentiable()) return forward(std::move(inputs));

  static nb::handle apply = torch::api("apply_graph");
  nb::list tracked;
  for (size_t input : differentiable_inputs_) tracked.append(inputs[input]);
  return torch::leaves(apply(shared_from_this(), torch::to_list(inputs), *tracked));
}

std::shared_ptr<const Graph::Variant> Graph::variant_for(const Tensors& cotangents) {
  auto is_given = [&](size_t i) { return cotangents[i].is_valid() && output_requires_grad(i); };
  for (const auto& variant : variants_) {
    bool fits = true;
    for (size_t i = 0; fits && i < cotangents.size(); ++i) {
      const std::optional<torch::TensorSpec>& spec = variant->cotangents[i];
      fits = spec ? is_given(i) && spec->fit(cotangents[i]) <= torch::TensorSpec::Fit::kSameLayout : !is_given(i);
    }
    if (fits) return variant;
  }
  Values values(cotangents.size());
  std::vector<std::optional<torch::TensorSpec>> specs(cotangents.size());
  for (size_t i = 0; i < cotangents.size(); ++i) {
    if (!is_given(i)) continue;
    values[i] = make_cotangent(i, torch::type_of(cotangents[i]));
    specs[i].emplace(values[i].type());
  }
  ModeScope scope(Modes::current(), compilation_modes(Modes::current()));
  Pipeline::Backward compiled = pipeline_.backward(values);
  torch::PlanRunner runner(compiled.log.last());
  return variants_.emplace_back(new Variant{std::move(specs), std::move(compiled), std::move(runner)});
}

Tensors Graph::backward(Tensors saved, const Tensors& cotangents) {
  std::shared_ptr<const Variant> variant = last_variant_ = variant_for(cotangents);
  for (size_t i = 0; i < cotangents.size(); ++i) {
    if (variant->cotangents[i]) saved.push_back(cotangents[i]);
  }
  Modes current = Modes::current();
  ModeScope scope(current, current.without_autocast());
  Tensors results = variant->runner.run(std::move(saved));
  Tensors gradients(pipeline_.functional().inputs.size());
  for (size_t i = 0; i < results.size(); ++i) gradients[variant->compiled.targets[i]] = std::move(results[i]);
  return gradients;
}

const std::vector<bool>& Graph::saved_values_read(const std::vector<bool>& outputs) {
  if (auto known = saved_values_read_.find(outputs); known != saved_values_read_.end()) return known->second;
  Values cotangents = pipeline_.default_cotangents();
  for (size_t i = 0; i < cotangents.size(); ++i) {
    if (!outputs.at(i)) cotangents[i] = {};
  }
  ModeScope scope(Modes::current(), compilation_modes(Modes::current()));
  return saved_values_read_.emplace(outputs, pipeline_.saved_values_read(cotangents)).first->second;
}

std::vector<PassLog::Entry> Graph::backward_traces() {
  if (!pipeline_.is_differentiable()) return {};
  if (last_variant_) return last_variant_->compiled.log.traces();
  ModeScope scope(Modes::current(), compilation_modes(Modes::current()));
  return pipeline_.backward(pipeline_.default_cotangents()).log.traces();
}

Tensors Graph::replay(const Tensors& inputs) const {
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
    Tensors results = torch::results_of(*op, torch::PreparedCall(op)([&](size_t i) { return tensor(operands[i]); }));
    for (size_t i = 0; i < results.size(); ++i) tensors[op->results[i]] = results[i];
  }
  Tensors outputs;
  for (const Value& output : trace.outputs) outputs.push_back(nb::borrow(tensor(output)));
  return outputs;
}

}  // namespace fulmen::driver
