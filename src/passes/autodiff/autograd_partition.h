#pragma once

#include <map>

#include "base/index_set.h"
#include "ir/trace.h"

namespace fulmen {

// Divides the ops that backward goes through into parts, such that a graph with a node for each part connects inputs
// and results exactly as eager's does. Two ops share a part if the same results are the nearest downstream of both.
//
// A *step* is a position in `opened.ops`. A *port* is a value at which a gradient enters or leaves a part.
struct AutogradPartition {
  // `trace` has no mutation and returns values that own their memory. `returned_views` may be of those or of inputs.
  // `active` holds all that requires a gradient.
  AutogradPartition(const Trace& trace, const Values& returned_views, const ValueSet& active);

  struct Part {
    IndexSet results;  // The nearest ones downstream, which identify it.
    IndexSet reach;    // All results from which a gradient can arrive.
    IndexSet steps;    // Those that lead to a returned view may be in several parts.
    IndexSet gives;    // The ports that it computes,
    IndexSet reads;    // and those of its operands.
  };
  struct View {
    size_t base;  // A port.
    IndexSet steps;
  };

  Trace opened;
  Values ports;  // The inputs, the outputs, the views, and then the values between parts. Empty without a gradient.
  size_t first_output, first_view, first_inner;
  std::vector<Part> parts;           // Each comes after those that it reads from.
  std::map<size_t, size_t> part_of;  // For each port that a part gives.
  std::map<size_t, View> views;      // By port.
  ValueSet reached;                  // The values that some result has a gradient for.

  bool is_input(size_t port) const { return port < first_output; }
  bool is_result(size_t port) const { return port >= first_output && port < first_inner; }

  // The input or output that a port is a view of, or the port itself.
  size_t root(size_t port) const;
};

// The values whose gradients are needed, if nobody has asked for those of the `unwanted` inputs and results.
ValueSet wanted_values(const AutogradPartition& partition, const IndexSet& unwanted);
IndexSet steps_towards_wanted(const AutogradPartition& partition, IndexSet steps, const IndexSet& unwanted);

// What one backward pass covers.
struct BackwardScope {
  std::vector<bool> parts;
  IndexSet stops;  // The views whose gradients are wanted as they are. Other views pass theirs on.
  IndexSet unwanted;

  bool operator==(const BackwardScope&) const = default;
};

// Its steps as a trace, from the ports that they read to those that have cotangents.
struct ScopedTrace {
  ScopedTrace(const AutogradPartition& partition, const BackwardScope& scope, const Values& cotangents_by_port);

  Trace trace;
  ValueSet active;
  Values cotangents;            // For each output.
  std::vector<size_t> sources;  // The port of each input.
  IndexSet steps;
};

}  // namespace fulmen
