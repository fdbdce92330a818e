#pragma once

#include "loops/graph.h"
#include "loops/program.h"

namespace fulmen::loops {

// Lowering recurses through each view of a value that is not stored.
inline constexpr int kMaxNestedViews = 256;

// A set of anchors as one kernel.
struct Lowered {
  const char* refusal = nullptr;  // Why there is no such kernel. No single anchor of a finished graph is refused.
  int tangled = kNone;  // A node that it would compute at too long or too large an index, or behind too many views.
  Program program;
  std::vector<int> arguments, results;  // The node in each buffer.
};

// `members` is in ascending order.
Lowered lower(const Graph& graph, const std::vector<int>& members);

}  // namespace fulmen::loops
