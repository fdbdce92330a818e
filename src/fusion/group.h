#pragma once

#include "loops/lower.h"

namespace fulmen::fusion {

// Something that runs: an op that is not fused, or else a kernel.
struct Step {
  OpRef op;
  std::vector<int> members;  // The anchors of a kernel, in ascending order.
  loops::Lowered lowered;
  std::vector<std::string> refusals;
};

// Merges anchors into kernels, and gives the steps in an order in which they can run.
std::vector<Step> group(const Trace& trace, const loops::Graph& graph);

}  // namespace fulmen::fusion
