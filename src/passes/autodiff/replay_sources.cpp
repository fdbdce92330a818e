#include "passes/autodiff/replay_sources.h"

#include <algorithm>

#include "base/min_cut.h"
#include "ops/prims.h"
#include "passes/aliases.h"
#include "passes/memory/recomputation.h"
#include "passes/simplify/flatten.h"

namespace fulmen {
namespace {

// In elements. Most calls are never replayed, and one that updates its weights should not copy them all.
constexpr int64_t kLargestCopiedWeight = 1 << 16;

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
  bool draws_later = false;  // Then every earlier draw is needed too, to bring the generator to its state.
  for (size_t step = opened.ops.size(); step-- > 0;) {
    const Op& op = *opened.ops[step];
    runs[step] = (draws_later && op.has(kRandom)) ||
                 std::ranges::any_of(op.results, [&](const Value& result) { return needed.contains(result); });
    if (!runs[step]) continue;
    draws_later |= op.has(kRandom);
    std::ranges::for_each(op.args.tensors(), need);
  }
}

Values snapshots_for_replay(const Trace& opened, const ValueSet& active, const ValueSet& saved,
                            const ValueSet& available) {
  ReplaySources sources(opened, active, saved);
  MinCut network;
  Values stale;
  ValueMap<int> entry;  // A value is an edge from this node to the next.
  auto add = [&](const Value& value, bool can_save) {
    stale.push_back(value);
    entry[value] = network.add_node();
    network.add_edge(entry[value], network.add_node(), can_save ? likely_bytes(value) + 1 : MinCut::kInfinite);
  };
  for (const OpRef& op : opened.ops) {
    if (!op->is(prims::kWrite)) continue;
    const Value& input = op->args[0].tensor();
    bool is_large_weight = active.contains(input) && likely_elements(input) > kLargestCopiedWeight;
    if (is_large_weight || saved.contains(input) || !sources.values.contains(input)) continue;
    add(input, true);
    network.add_edge(MinCut::kSource, entry[input], MinCut::kInfinite);
  }
  if (stale.empty()) return {};
  ValueSet parts = views_of_updated_inputs(flatten(opened));
  for (size_t step = 0; step < opened.ops.size(); ++step) {
    const Op& op = *opened.ops[step];
    Values operands = sources.runs[step] ? op.args.tensors() : Values();
    std::erase_if(operands, [&](const Value& operand) { return !entry.contains(operand); });
    if (operands.empty()) continue;
    bool must_run =
        op.has(kRandom) || std::ranges::any_of(op.results, [&](const Value& x) { return active.contains(x); });
    int node = must_run ? MinCut::kSink : network.add_node();
    for (const Value& operand : operands) network.add_edge(entry[operand] + 1, node, MinCut::kInfinite);
    for (const Value& result : must_run ? Values() : op.results) {
      if (saved.contains(result)) continue;
      add(result, (!is_view(op) || parts.contains(result)) && available.contains(result));
      network.add_edge(node, entry[result], MinCut::kInfinite);
    }
  }
  std::vector<bool> is_later = network.solve();
  std::erase_if(stale, [&](const Value& value) { return is_later[entry[value]] || !is_later[entry[value] + 1]; });
  return stale;
}

}  // namespace fulmen
