#include "runtime/autograd_nodes.h"

#include "passes/autodiff/autodiff.h"
#include "passes/autodiff/history.h"

namespace fulmen {
namespace {

std::vector<NodePlan> plan_deliveries(const AutogradPartition& partition, const Stretches& stretches) {
  std::map<size_t, IndexSet> reach;
  for (const AutogradPartition::Part& part : partition.parts) {
    for (size_t port : part.reads) {
      if (partition.is_input(port)) unite(reach[port], part.reach);
    }
  }
  std::vector<size_t> stretch_of(partition.first_output);
  for (size_t i = 0; i < stretches.size(); ++i) {
    for (size_t input : stretches[i]) stretch_of[input] = stretches.size() - i;
  }
  std::vector<size_t> order;
  for (const auto& [input, results] : reach) order.push_back(input);
  std::ranges::stable_sort(order, {}, [&](size_t input) { return stretch_of[input]; });

  std::vector<NodePlan> nodes;
  std::map<std::pair<size_t, IndexSet>, size_t> known;
  for (size_t input : order) {
    auto [entry, is_new] = known.emplace(std::pair(stretch_of[input], reach[input]), nodes.size());
    if (is_new) nodes.emplace_back();
    nodes[entry->second].inputs.push_back(input);
  }
  return nodes;
}

// Whether every other part leads to the first.
bool runs_last(const AutogradPartition& partition) {
  auto leads_to_first = [&](const auto& part) { return includes(partition.parts[0].reach, part.reach); };
  return std::ranges::all_of(partition.parts, leads_to_first);
}

}  // namespace

std::vector<NodePlan> plan_autograd_nodes(const AutogradPartition& partition, const Stretches& stretches) {
  std::vector<NodePlan> nodes = plan_deliveries(partition, stretches);
  std::unordered_map<size_t, size_t> node_of;  // By port.
  for (size_t node = 0; node < nodes.size(); ++node) {
    for (size_t input : nodes[node].inputs) node_of[input] = node;
  }
  auto is_input = [&](size_t port) { return partition.is_input(port); };
  bool first_delivers =
      nodes.size() == 1 && runs_last(partition) && std::ranges::any_of(partition.parts[0].reads, is_input);
  for (size_t index = 0; index < partition.parts.size(); ++index) {
    if (index > 0 || !first_delivers) nodes.emplace_back();
    size_t own = nodes.size() - 1;
    NodePlan& node = nodes[own];
    node.part = index;
    for (size_t port : partition.parts[index].gives) {
      node_of[port] = own;
      if (partition.is_result(port)) node.outputs.push_back(port);
    }
    for (size_t port : partition.parts[index].reads) {
      if (partition.is_result(port)) {
        node.results.push_back(port);
      } else if (size_t source = node_of.at(port); source != own) {
        insert(node.links, source);
        // The device decides the thread and the stream on which autograd runs the node.
        nodes[source].link = partition.ports[port].device();
      }
    }
  }
  return nodes;
}

IndexSet leading_inputs(const AutogradPartition& partition) {
  ValueMap<IndexSet> uncovered;  // The inputs behind a value that no leading input reaches yet.
  for (size_t input = 0; input < partition.first_output; ++input) {
    if (partition.ports[input]) uncovered[partition.ports[input]] = {input};
  }
  IndexSet leading;
  ValueSet covered;
  for (const OpRef& op : partition.opened.ops) {
    if (std::ranges::none_of(op->results, [&](const Value& result) { return partition.reached.contains(result); }) &&
        !op->is(Family::kView)) {
      continue;
    }
    IndexSet sources;
    bool is_covered = false;
    for (const Value& operand : op->args.tensors()) {
      is_covered |= covered.contains(operand);
      if (uncovered.contains(operand)) unite(sources, uncovered[operand]);
    }
    if (!is_covered && !sources.empty() && !saves_nothing(*op)) {
      insert(leading, sources[0]);
      is_covered = true;
    }
    for (const Value& result : op->no_grad ? Values() : op->results) {
      if (is_covered) {
        covered.insert(result);
      } else {
        uncovered[result] = sources;
      }
    }
  }
  return leading;
}

}  // namespace fulmen
