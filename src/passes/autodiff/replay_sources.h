#pragma once

#include "ir/trace.h"

namespace fulmen {

// What it takes to run an opened trace again under PyTorch's autograd, as `create_graph=True` needs.
struct ReplaySources {
  // `saved` values that have no gradient stand in for the ops behind them.
  ReplaySources(const Trace& opened, const ValueSet& active, const ValueSet& saved);

  std::vector<bool> runs;  // For each op. A random one never runs, but may need a node.
  ValueSet values;         // The inputs and saved values that those read.
  ValueMap<Value> finals;  // What the trace leaves in an input that has a gradient, which that input then stands for.
};

// A replay applies such an op's mask again, so its first result need not be saved.
bool is_dropout(const Op& op);

// The fewest bytes to save besides, so that a replay neither draws nor reads an input that the trace has overwritten.
// `forward` is what runs in place of `opened`.
Values snapshots_for_replay(const Trace& opened, const ValueSet& active, const Values& saved, const Trace& forward);

// Backward may keep less than eager does, such as only what a norm has made of its operand. These are such `read`
// values that a replay would lose if the caller overwrote an input.
Values operands_for_replay(const Trace& opened, const ValueSet& read, const Values& saved, const Trace& forward);

// The op of eager's whose node an output has, unless that node saves nothing.
struct OutputMaker {
  size_t output;
  OpRef op;
  Value result;  // An in-place op leaves a copy of it.
};
std::vector<OutputMaker> find_output_makers(const Trace& functional, const ValueSet& active);

}  // namespace fulmen
