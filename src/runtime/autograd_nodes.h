#pragma once

#include "passes/autodiff/autograd_partition.h"
#include "runtime/stretches.h"

namespace fulmen {

// One node in PyTorch's autograd. It stands for a part of the trace, or delivers the gradients of some inputs, or both.
// Its edges lead to the inputs, the results and the links, in that order.
struct NodePlan {
  std::optional<size_t> part;
  std::vector<size_t> outputs;  // Ports. A link follows them if other nodes need one.
  std::optional<Device> link;
  std::vector<size_t> inputs;   // Ports.
  std::vector<size_t> results;  // The ports of those that the part reads.
  std::vector<size_t> links;    // Earlier nodes.
};

// In the order in which to make them, so that autograd runs every part before it asks for an input's gradient.
// Inputs share a node if the same results reach them and they are in the same stretch.
std::vector<NodePlan> plan_autograd_nodes(const AutogradPartition& partition, const Stretches& stretches);

// The inputs from which all the steps that save anything can be reached.
IndexSet leading_inputs(const AutogradPartition& partition);

}  // namespace fulmen
