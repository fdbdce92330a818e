#include "passes/memory/recomputation.h"

#include <algorithm>

#include "base/min_cut.h"
#include "ops/collectives.h"
#include "ops/precision/unpack.h"
#include "ops/prims.h"
#include "passes/aliases.h"

namespace fulmen {
namespace {

// Recomputing a value that reads more large tensors than this costs more than saving it. Without the bound,
// backward would rebuild a whole residual stream from the outputs of the layers.
constexpr size_t kMostLargeReads = 4;

// The values that one checkpointed region computes for the rest of the trace.
ValueSet region_results(const Trace& forward) {
  Aliases aliases(forward);
  ValueMap<const Op*> made_by = producers(forward);
  ValueSet results;
  for (const OpRef& op : forward.ops) {
    for (const Value& operand : op->args.tensors()) {
      auto maker = made_by.find(aliases.root(operand));
      if (maker == made_by.end() || maker->second->checkpoint == 0) continue;
      if (maker->second->checkpoint != op->checkpoint && op->checkpoint != kSavedByPolicy) results.insert(maker->first);
    }
  }
  return results;
}

Values used_values(const Trace& trace) {
  Values used = trace.outputs;
  for (const OpRef& op : trace.ops) {
    for (const Value& operand : op->args.tensors()) used.push_back(operand);
  }
  return used;
}

// What forward writes to memory whatever is saved, and the statistics that a reduction's kernel can write as well.
ValueSet stored_values(const Trace& forward) {
  ValueSet stored;
  for (const OpRef& op : forward.ops) {
    Values operands = op->args.tensors();
    auto is_statistic = [&](const Value& x) { return stored.contains(x) && x.numel() == op->result().numel(); };
    if (op->is(Family::kLibrary)) continue;
    if (op->is(Family::kReduction) || std::ranges::any_of(operands, is_statistic)) stored.insert(op->result());
  }
  stored.merge(needed_in_memory(forward, Aliases(forward)));
  for (const OpRef& op : forward.ops) {
    if (op->is(Family::kLibrary)) stored.insert(op->results.begin(), op->results.end());
  }
  return stored;
}

// What a reduction reads, before any cast or squaring. A deviation from a mean does not count.
ValueSet reduced_values(const Trace& forward) {
  Aliases aliases(forward);
  ValueSet reduced;
  for (size_t step = forward.ops.size(); step-- > 0;) {
    const OpRef& op = forward.ops[step];
    Values operands = op->args.tensors();
    bool passes_on =
        op->is(prims::kConvert) || (op->is(prims::kMul) && operands.size() == 2 && operands[0] == operands[1]);
    if (op->is(prims::kSub)) reduced.erase(op->result());
    if (op->is(Family::kReduction) || (passes_on && reduced.contains(op->result())))
      reduced.insert(aliases.root(operands[0]));
  }
  return reduced;
}

}  // namespace

// A size that happens to be 0 or 1 in the traced call must not make a value look free.
int64_t likely_elements(const Value& value) {
  int64_t count = 1;
  for (const Expr& size : value.sizes()) count *= std::max<int64_t>(size.estimate(), size.is_constant() ? 0 : 2);
  return count;
}

int64_t likely_bytes(const Value& value) { return likely_elements(value) * item_size(value.dtype()); }

ValueSet cheap_values(const Trace& forward, const ValueSet& kept) {
  ValueSet boundary = region_results(forward);
  ValueSet cheap;
  ValueMap<Values> reads;
  for (const OpRef& op : forward.ops) {
    if (collectives::is_gathered_again(*op)) {
      cheap.insert(op->result());
      reads[op->result()] = {op->result()};
      continue;
    }
    if (op->checkpoint != 0) {
      bool is_chosen = op->checkpoint == kSavedByPolicy && op->is(Family::kLibrary);
      for (const Value& result : op->results) {
        if (!op->is_effectful() && !boundary.contains(result) && !is_chosen) cheap.insert(result);
      }
      continue;
    }
    if (!op->is(Family::kElementwise) && !op->is(Family::kMovement) && !is_view(*op) && !op->is(ops::kUnpack)) continue;
    if (kept.contains(op->result())) continue;
    Values sources;
    for (const Value& operand : op->args.tensors()) {
      for (const Value& source : cheap.contains(operand) ? reads[operand] : Values{operand}) {
        bool is_large = likely_elements(source) * 8 >= likely_elements(op->result());
        if (is_large && std::ranges::count(sources, source) == 0) sources.push_back(source);
      }
    }
    if (sources.size() > kMostLargeReads && !is_view(*op)) continue;
    cheap.insert(op->result());
    reads[op->result()] = std::move(sources);
  }
  return cheap;
}

ValueSet views_of_updated_inputs(const Trace& flat) {
  ValueSet updated;
  for (const OpRef& op : flat.ops) {
    if (op->is(prims::kUpdateView)) updated.insert({op->args[0].tensor(), op->result()});
  }
  ValueSet views;
  if (updated.empty()) return views;
  Aliases aliases(flat);
  for (const OpRef& op : flat.ops) {
    if (is_view(*op) && updated.contains(aliases.root(op->result())) && is_dense(op->result().type()))
      views.insert(op->result());
  }
  return views;
}

// The sink's side of the cut is what backward has or computes.
Values cheapest_cut(const JointTrace& joint, const ValueSet& copied, const ValueSet& cheap, const Prices& prices) {
  ValueSet stored = stored_values(joint.forward);
  // A replay needs a norm's operand, which eager saves, and cannot get it back from what the norm has made of it.
  stored.merge(reduced_values(joint.forward));
  ValueSet parts = views_of_updated_inputs(joint.forward);
  MinCut network;
  Values candidates;
  ValueMap<int> entry;  // A value is an edge from this node to the next.
  auto add = [&](const Value& value, int maker, int64_t cost) {
    candidates.push_back(value);
    entry[value] = network.add_node();
    network.add_edge(entry[value], network.add_node(), cost);
    network.add_edge(maker, entry[value], MinCut::kInfinite);
  };
  for (const Value& input : joint.forward.inputs)
    add(input, MinCut::kSource, copied.contains(input) ? likely_bytes(input) + 1 : 1);
  for (const OpRef& op : joint.forward.ops) {
    auto price = prices.find(op.get());
    bool is_cheap = std::ranges::any_of(op->results, [&](const Value& result) { return cheap.contains(result); });
    int again = is_cheap || price != prices.end() ? network.add_node() : MinCut::kSource;
    if (again != MinCut::kSource) {
      if (!is_cheap) network.add_edge(MinCut::kSource, again, price->second);
      for (const Value& operand : op->args.tensors()) network.add_edge(entry[operand] + 1, again, MinCut::kInfinite);
    }
    for (const Value& result : op->results) {
      // Between values of about one size, the one that needs no extra write wins.
      int64_t cost = likely_bytes(result) + (stored.contains(result) ? 0 : likely_bytes(result) / 8) + 1;
      // A view keeps all of its root alive, so the root is saved instead.
      add(result, is_cheap && !cheap.contains(result) ? MinCut::kSource : again,
          is_view(*op) && !parts.contains(result) ? MinCut::kInfinite : cost);
    }
  }
  for (const Value& value : used_values(joint.backward)) {
    if (entry.contains(value)) network.add_edge(entry[value] + 1, MinCut::kSink, MinCut::kInfinite);
  }
  std::vector<bool> in_backward = network.solve();
  std::erase_if(candidates,
                [&](const Value& value) { return in_backward[entry[value]] || !in_backward[entry[value] + 1]; });
  return candidates;
}

}  // namespace fulmen
