#pragma once

#include "ops/backward.h"
#include "passes/autodiff/autograd_partition.h"

// Which of a forward pass's saved values each op's derivative depends on.
namespace fulmen {

// What forward keeps for backward.
struct SavedValues {
  Values values;
  ValueMap<size_t> watched;  // The places of the inputs and outputs that eager saves, by their values before CSE.
};

struct SavedUse {
  IndexSet reads;    // By its compiled backward, which may recompute what eager would have saved.
  IndexSet watches;  // Eager's node refuses to run once one of these has been overwritten.
};

// The backward of a trace, for cotangents that nothing else has.
Trace differentiate_alone(Trace forward, const ValueSet& active, const std::function<void(Backward&)>& pytorch_formula);

// One for each step.
std::vector<SavedUse> find_saved_uses(const Trace& forward, const AutogradPartition& partition, const ValueSet& active,
                                      const SavedValues& saved, const std::function<void(Backward&)>& pytorch_formula);

// The watched values that some result's backward would read although eager's does not depend on them.
IndexSet watched_elsewhere(const AutogradPartition& partition, const std::vector<SavedUse>& uses,
                           const SavedValues& saved);

}  // namespace fulmen
