#include "transforms/remat.h"

#include <algorithm>

#include "base/error.h"
#include "base/min_cut.h"
#include "ir/builder.h"
#include "transforms/aliases.h"
#include "transforms/cse.h"
#include "transforms/dce.h"
#include "transforms/flatten.h"

namespace fulmen {
namespace {

// Recomputing a value that reads more large tensors than this costs more than saving it. Without the bound,
// backward would rebuild a whole residual stream from the outputs of the layers.
constexpr size_t kMostLargeReads = 4;

// A size that happens to be 0 or 1 in the traced call must not make a value look free.
int64_t elements(const Value& value) {
  int64_t count = 1;
  for (const Expr& size : value.sizes()) count *= std::max<int64_t>(size.estimate(), size.is_constant() ? 0 : 2);
  return count;
}

int64_t bytes(const Value& value) { return elements(value) * item_size(value.dtype()); }

// The values that one checkpointed region computes for the rest of the trace.
ValueSet region_results(const Trace& forward) {
  Aliases aliases(forward);
  ValueMap<const Op*> made_by = producers(forward);
  ValueSet results;
  for (const OpRef& op : forward.ops) {
    for (const Value& operand : op->args.tensors()) {
      auto maker = made_by.find(aliases.root(operand));
      if (maker == made_by.end() || maker->second->checkpoint == 0) continue;
      if (maker->second->checkpoint != op->checkpoint) results.insert(maker->first);
    }
  }
  return results;
}

ValueSet recomputable_values(const Trace& forward) {
  ValueSet boundary = region_results(forward);
  ValueSet cheap;
  ValueMap<Values> reads;
  for (const OpRef& op : forward.ops) {
    if (op->checkpoint != 0) {
      for (const Value& result : op->results) {
        if (!op->is_effectful() && !boundary.contains(result)) cheap.insert(result);
      }
      continue;
    }
    if (!op->is(Family::kElementwise) && !op->is(Family::kMovement) && !is_view(*op)) continue;
    Values sources;
    for (const Value& operand : op->args.tensors()) {
      for (const Value& source : cheap.contains(operand) ? reads[operand] : Values{operand}) {
        bool is_large = elements(source) * 8 >= elements(op->result());
        if (is_large && std::ranges::count(sources, source) == 0) sources.push_back(source);
      }
    }
    if (sources.size() > kMostLargeReads && !is_view(*op)) continue;
    cheap.insert(op->result());
    reads[op->result()] = std::move(sources);
  }
  return cheap;
}

Values used_values(const Trace& trace) {
  Values used = trace.outputs;
  for (const OpRef& op : trace.ops) {
    for (const Value& operand : op->args.tensors()) used.push_back(operand);
  }
  return used;
}

}  // namespace

JointTrace join_traces(const Trace& forward, const Trace& backward) {
  Trace both = flatten(forward);
  Trace reverse = flatten(backward);
  std::erase(reverse.outputs, Value());
  JointTrace joint{eliminate_common_subexpressions(both), reverse.without_ops()};
  both.ops.insert(both.ops.end(), reverse.ops.begin(), reverse.ops.end());
  both.outputs = reverse.outputs;
  both = eliminate_common_subexpressions(both);
  joint.backward.ops.assign(both.ops.begin() + std::ssize(joint.forward.ops), both.ops.end());
  joint.backward.outputs = both.outputs;
  joint.backward = eliminate_dead_code(joint.backward);
  return joint;
}

Values choose_saved_values(const JointTrace& joint, const ValueSet& copied) {
  ValueSet cheap = recomputable_values(joint.forward);
  MinCut network;
  Values candidates;
  ValueMap<int> entry;  // A value is an edge from this node to the next.
  auto add = [&](const Value& value, int64_t cost) {
    candidates.push_back(value);
    entry[value] = network.add_node();
    network.add_edge(entry[value], network.add_node(), cost);
    if (!cheap.contains(value)) network.add_edge(MinCut::kSource, entry[value], MinCut::kInfinite);
  };
  for (const Value& input : joint.forward.inputs) add(input, copied.contains(input) ? bytes(input) + 1 : 1);
  for (const OpRef& op : joint.forward.ops) {
    for (const Value& result : op->results) {
      // A view keeps all of its root alive, so the root is saved instead.
      add(result, is_view(*op) ? MinCut::kInfinite : bytes(result) + 1);
      if (!cheap.contains(result)) continue;
      for (const Value& operand : op->args.tensors()) {
        network.add_edge(entry[operand] + 1, entry[result], MinCut::kInfinite);
      }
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

Trace close_backward(const JointTrace& joint, const Values& saved) {
  Trace closed = joint.backward.without_ops();
  closed.inputs.insert(closed.inputs.begin(), saved.begin(), saved.end());
  ValueSet available(closed.inputs.begin(), closed.inputs.end());
  ValueMap<OpRef> forward_ops;
  for (const OpRef& op : joint.forward.ops) {
    for (const Value& result : op->results) forward_ops[result] = op;
  }
  Builder b(closed);
  auto append = [&](const OpRef& op) {
    Op again = *op;
    for (Value& result : again.results) {
      if (!available.insert(result).second) result = b.new_value(result.type());  // Saved, unlike its siblings.
    }
    b.append(std::move(again));
  };
  auto recompute = [&](Values pending) {
    while (!pending.empty()) {
      Value value = pending.back();
      if (available.contains(value)) {
        pending.pop_back();
        continue;
      }
      const OpRef& op = forward_ops[value];
      FULMEN_CHECK(op && !op->is_effectful(), "backward needs ", value.name(), ", which was not saved");
      size_t before = pending.size();
      for (const Value& operand : op->args.tensors()) {
        if (!available.contains(operand)) pending.push_back(operand);
      }
      if (pending.size() == before) append(op);
    }
  };
  for (const OpRef& op : joint.backward.ops) {
    recompute(op->args.tensors());
    append(op);
  }
  recompute(closed.outputs);
  return closed;
}

}  // namespace fulmen
