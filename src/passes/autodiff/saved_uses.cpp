#include "passes/autodiff/saved_uses.h"

#include "passes/aliases.h"
#include "passes/autodiff/autodiff.h"
#include "passes/memory/remat.h"
#include "passes/simplify/dce.h"

namespace fulmen {
namespace {

// What its effects read counts among its outputs.
Trace all_of_derivative(const OpRef& op, const AutogradPartition& partition, const ValueSet& active,
                        const std::function<void(Backward&)>& pytorch_formula) {
  Values reached = op->results;
  std::erase_if(reached, [&](const Value& result) { return !partition.reached.contains(result); });
  Trace alone{.inputs = op->args.tensors(), .ops = {op}, .outputs = reached, .next_name = partition.opened.next_name};
  Trace reverse = differentiate_alone(alone, active, pytorch_formula);
  std::erase(reverse.outputs, Value());
  for (const OpRef& effect : reverse.ops) {
    if (effect->is_effectful()) std::ranges::copy(effect->args.tensors(), std::back_inserter(reverse.outputs));
  }
  return reverse;
}

// For each value, the saved ones that it is computed from.
ValueMap<IndexSet> find_origins(const JointTrace& joint, const Values& saved) {
  ValueMap<IndexSet> origins;
  for (size_t i = 0; i < saved.size(); ++i) origins[saved[i]] = {i};
  for (const Trace* trace : {&joint.forward, &joint.backward}) {
    for (const OpRef& op : trace->ops) {
      IndexSet found;
      for (const Value& operand : op->args.tensors()) unite(found, origins[operand]);
      for (const Value& result : op->results) origins.emplace(result, found);
    }
  }
  return origins;
}

}  // namespace

Trace differentiate_alone(Trace forward, const ValueSet& active,
                          const std::function<void(Backward&)>& pytorch_formula) {
  Values cotangents;
  for (const Value& output : forward.outputs) {
    TensorType type = output.type();
    type.strides = preserved_strides(type);
    cotangents.push_back(Builder(forward).new_value(type));
  }
  return eliminate_dead_code(differentiate(forward, active, cotangents, pytorch_formula));
}

std::vector<SavedUse> find_saved_uses(const Trace& forward, const AutogradPartition& partition, const ValueSet& active,
                                      const SavedValues& saved, const std::function<void(Backward&)>& pytorch_formula) {
  const std::vector<OpRef>& ops = partition.opened.ops;
  std::vector<SavedUse> uses(ops.size());
  Aliases aliases(forward);
  Trace all{.next_name = forward.next_name};
  std::vector<size_t> owners;  // The step of each output.
  for (size_t step = 0; step < ops.size(); ++step) {
    auto is_reached = [&](const Value& result) { return partition.reached.contains(result); };
    if (std::ranges::none_of(ops[step]->results, is_reached)) continue;
    Trace reverse = all_of_derivative(ops[step], partition, active, pytorch_formula);
    Values read = ops[step]->checkpoint != 0 ? ops[step]->args.tensors() : Values();
    for (const OpRef& op : reverse.ops) std::ranges::copy(op->args.tensors(), std::back_inserter(read));
    for (const Value& value : read) {
      if (auto found = saved.watched.find(aliases.root(value)); found != saved.watched.end())
        insert(uses[step].watches, found->second);
    }
    std::ranges::copy(reverse.inputs, std::back_inserter(all.inputs));
    std::ranges::copy(reverse.ops, std::back_inserter(all.ops));
    std::ranges::copy(reverse.outputs, std::back_inserter(all.outputs));
    owners.resize(all.outputs.size(), step);
  }
  JointTrace joint = join_traces(forward, all);
  ValueMap<IndexSet> origins = find_origins(joint, saved.values);
  for (size_t i = 0; i < owners.size(); ++i) unite(uses[owners[i]].reads, origins[joint.backward.outputs[i]]);
  return uses;
}

IndexSet watched_elsewhere(const AutogradPartition& partition, const std::vector<SavedUse>& uses,
                           const SavedValues& saved) {
  std::map<size_t, IndexSet> watching;  // The results whose backward passes check each value.
  for (const auto& [value, place] : saved.watched) watching[place];
  for (const AutogradPartition::Part& part : partition.parts) {
    IndexSet watched;
    for (size_t step : part.steps) unite(watched, uses[step].watches);
    for (size_t place : watched) unite(watching[place], part.reach);
  }
  IndexSet found;
  for (const AutogradPartition::Part& part : partition.parts) {
    for (size_t step : part.steps) {
      for (size_t place : uses[step].reads) {
        auto results = watching.find(place);
        if (results != watching.end() && !results->second.empty() && !includes(results->second, part.reach))
          insert(found, place);
      }
    }
  }
  return found;
}

}  // namespace fulmen
