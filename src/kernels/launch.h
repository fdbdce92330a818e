#pragma once

#include "loops/graph.h"
#include "loops/program.h"

namespace fulmen::fusion {

// A kernel that may still be joined with others, or an op that is not fused.
struct Launch {
  OpRef op;          // Null for a kernel.
  Values arguments;  // Stored tensors. For an op, the roots of its operands.
  Values results;
  ValueMap<Value> destinations;  // The argument that a result is written into.
  std::vector<OpRef> body;       // For an op, the views of its operands and then itself.
  SourceLine line;
  Program program;
  std::vector<std::string> refusals;
  bool is_final = false;  // As in `Fusion`.

  bool reads(const Value& value) const;
  bool needs(const Launch& earlier) const;

  // Whether it is made of loops that blocks of any size can run.
  bool can_be_part() const;
};

using Launches = std::vector<Launch>;

// How many launches apart two may be that are joined.
inline constexpr size_t kReach = 24;

// The kernels of a trace and the ops between them, in an order in which they can run.
Launches list_launches(const Trace& trace, const Graph& graph);

// Gives a kernel a last argument that no instruction reads, for a result to be written into.
void add_unread_argument(Launch& launch, const Value& destination);

// A compound kernel with the buffers that these members need, given in order. It does not store `hidden` results.
Launch join_launches(Program::Form form, const std::vector<const Launch*>& members, const ValueSet& hidden = {});

Part part_of(const Launch& compound, const Launch& member, Part::Role role);
Window window_of(const Launch& compound, const Node& view, const Node& root);

// Gives it a window for each value, which may be empty.
void add_windows(Launch& compound, const Graph& graph, const Values& values);

// Drops the launches that have been reset, once joined into others.
void drop_joined(Launches& launches);

// The op for a kernel.
OpRef make_fusion(Launch launch, int number);

}  // namespace fulmen::fusion
