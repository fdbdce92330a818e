#pragma once

#include "ir/trace.h"

namespace fulmen {

// What it takes to run an opened trace again under PyTorch's autograd, as `create_graph=True` needs.
struct ReplaySources {
  // `saved` values that have no gradient stand in for the ops behind them.
  ReplaySources(const Trace& opened, const ValueSet& active, const ValueSet& saved);

  std::vector<bool> runs;  // For each op.
  ValueSet values;         // The inputs and saved values that those read.
  ValueMap<Value> finals;  // What the trace leaves in an input that has a gradient, which that input then stands for.
};

// The fewest bytes to save besides, so that a replay reads no input that the trace has overwritten.
// It chooses among the inputs and the `available` values.
Values snapshots_for_replay(const Trace& opened, const ValueSet& active, const ValueSet& saved,
                            const ValueSet& available);

}  // namespace fulmen
