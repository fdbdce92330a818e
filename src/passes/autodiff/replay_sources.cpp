#include "passes/autodiff/replay_sources.h"

#include <algorithm>

#include "base/min_cut.h"
#include "ops/prims.h"
#include "passes/aliases.h"
#include "passes/autodiff/history.h"
#include "passes/autodiff/recovery.h"
#include "passes/memory/recomputation.h"
#include "passes/simplify/flatten.h"

namespace fulmen {
namespace {

// In elements. Most calls are never replayed, and one that updates its weights should not copy them all.
constexpr int64_t kLargestCopied = 1 << 16;

bool any_in(const Values& values, const ValueSet& set) {
  return std::ranges::any_of(values, [&](const Value& value) { return set.contains(value); });
}

// One that PyTorch decomposes has no node of its own, and the results of another may lie in different parts.
void add_eager_ops(const std::vector<OpRef>& ops, ValueMap<OpRef>& made_by) {
  for (const OpRef& op : ops) {
    if (op->is(Family::kComposite) && !op->info->derivative && (!op->info->decompose || op->results.size() > 1)) {
      add_eager_ops(op->body, made_by);
    } else {
      for (const Value& result : op->results) made_by.emplace(result, op);
    }
  }
}

}  // namespace

ReplaySources::ReplaySources(const Trace& opened, const ValueSet& active, const ValueSet& saved)
    : runs(opened.ops.size()) {
  ValueSet inputs(opened.inputs.begin(), opened.inputs.end());
  for (const OpRef& op : opened.ops) {
    if (op->is(prims::kWrite) && active.contains(op->args[0].tensor()) && active.contains(op->args[1].tensor()))
      finals[op->args[1].tensor()] = op->args[0].tensor();
  }
  ValueSet needed;
  auto need = [&](const Value& value) {
    bool is_source =
        inputs.contains(value) || finals.contains(value) || (saved.contains(value) && !active.contains(value));
    (is_source ? values : needed).insert(value);
  };
  for (const Value& output : opened.outputs) {
    if (active.contains(output)) need(output);
  }
  for (size_t step = opened.ops.size(); step-- > 0;) {
    const Op& op = *opened.ops[step];
    runs[step] = any_in(op.results, needed) && (!op.has(kRandom) || any_in(op.results, active));
    if (runs[step]) std::ranges::for_each(op.args.tensors(), need);
  }
}

bool is_dropout(const Op& op) { return op.info->target == "aten::native_dropout"; }

Values snapshots_for_replay(const Trace& opened, const ValueSet& active, const Values& saved, const Trace& forward) {
  ValueSet kept(saved.begin(), saved.end());
  ReplaySources sources(opened, active, kept);
  Recovery recovery(forward);
  kept = recovery.reach(std::move(kept));
  MinCut network;
  Values stale;
  ValueMap<int> entry;  // A value is an edge from this node to the next.
  auto add = [&](const Value& value, int maker, bool can_save) {
    stale.push_back(value);
    entry[value] = network.add_node();
    network.add_edge(entry[value], network.add_node(), can_save ? likely_bytes(value) + 1 : MinCut::kInfinite);
    network.add_edge(maker, entry[value], MinCut::kInfinite);
  };
  for (const OpRef& op : opened.ops) {
    if (!op->is(prims::kWrite)) continue;
    const Value& input = op->args[0].tensor();
    bool is_large_weight = active.contains(input) && likely_elements(input) > kLargestCopied;
    if (!is_large_weight && !kept.contains(input) && sources.values.contains(input)) add(input, MinCut::kSource, true);
  }
  ValueSet parts = views_of_updated_inputs(flatten(opened));
  for (size_t step = 0; step < opened.ops.size(); ++step) {
    const Op& op = *opened.ops[step];
    for (const Value& drawn : op.has(kRandom) ? op.results : Values()) {
      bool follows_from_mask = is_dropout(op) && sources.runs[step] && drawn == op.result();
      if (!follows_from_mask && !kept.contains(drawn) && recovery.merged(drawn)) add(drawn, MinCut::kSource, true);
    }
    Values operands = sources.runs[step] ? op.args.tensors() : Values();
    if (is_dropout(op) && sources.runs[step]) operands.push_back(op.results[1]);
    std::erase_if(operands, [&](const Value& operand) { return !entry.contains(operand); });
    if (operands.empty()) continue;
    bool must_run = any_in(op.results, active);
    int node = must_run ? MinCut::kSink : network.add_node();
    for (const Value& operand : operands) network.add_edge(entry[operand] + 1, node, MinCut::kInfinite);
    for (const Value& result : must_run ? Values() : op.results) {
      if (!kept.contains(result))
        add(result, node, (!is_view(op) || parts.contains(result)) && recovery.merged(result) == result);
    }
  }
  std::vector<bool> is_later = network.solve();
  std::erase_if(stale, [&](const Value& value) { return is_later[entry[value]] || !is_later[entry[value] + 1]; });
  for (Value& value : stale) value = recovery.merged(value);
  return stale;
}

Values operands_for_replay(const Trace& opened, const ValueSet& read, const Values& saved, const Trace& forward) {
  ValueSet kept(saved.begin(), saved.end());
  ValueSet at_risk;  // Lost without some input that is not saved.
  for (const Value& input : opened.inputs) {
    if (!kept.contains(input)) at_risk.insert(input);
  }
  std::optional<Recovery> recovery;
  Values found;
  for (const OpRef& op : opened.ops) {
    for (const Value& result : any_in(op->args.tensors(), at_risk) ? op->results : Values()) {
      if (kept.contains(result)) continue;
      bool is_needed = read.contains(result) && !op->is(prims::kUpdateView);
      if (!is_needed) {
        at_risk.insert(result);
        continue;
      }
      if (!recovery) kept = recovery.emplace(forward).reach(std::move(kept));
      Value merged = recovery->merged(result);
      if (merged && kept.insert(merged).second) found.push_back(merged);
    }
  }
  return found;
}

std::vector<OutputMaker> find_output_makers(const Trace& functional, const ValueSet& active) {
  ValueMap<OpRef> made_by;
  add_eager_ops(functional.ops, made_by);
  std::vector<OutputMaker> makers;
  for (size_t output = 0; output < functional.outputs.size(); ++output) {
    auto maker = made_by.find(functional.outputs[output]);
    while (maker != made_by.end() && maker->second->is(prims::kCopy))
      maker = made_by.find(maker->second->args[0].tensor());
    if (maker != made_by.end() && active.contains(maker->first) && !saves_nothing(*maker->second))
      makers.push_back({output, maker->second, maker->first});
  }
  return makers;
}

}  // namespace fulmen
