#pragma once

#include "kernels/instance.h"
#include "loops/guess.h"
#include "loops/lower.h"

namespace fulmen::kernels {

using loops::Graph;
using loops::guess;
using loops::Node;

// One step of a trace: an op that a library runs, a kernel of generated loops, or a template's kernel.
struct Launch {
  OpRef op;          // Null for a kernel.
  Values arguments;  // Stored tensors. For an op, the roots of its operands.
  Values results;
  ValueMap<Value> destinations;  // The argument that a result is written into.
  std::vector<OpRef> body;       // For an op, the views of its operands and then itself.
  SourceLine line;

  // That of a template's kernel has only a device and buffers, and a `kept` that is 0 if there is nothing to do.
  loops::Program program;
  std::shared_ptr<Instance> instance;

  std::vector<std::string> refusals;  // Why it was not merged with its neighbours.
  bool is_final = false;              // Only kernels that cannot fail, and writes, come after it.

  bool is_loops() const { return op == nullptr && instance == nullptr; }
  bool overwrites() const;  // Perhaps what an earlier launch reads, which therefore cannot move past it.
  bool reads(const Value& value) const;
  bool needs(const Launch& earlier) const;

  // Where the value is among its arguments and then its results, or kNone.
  int buffer_of(const Value& value) const;

  // Whether it is made of CUDA loops that blocks of any size can run.
  bool can_be_hook() const;

  // Whether its loops read the tensor, and nowhere but at this index.
  bool reads_only_at(const Value& tensor, const Expr& index) const;

  // Whether it is pointwise, and each element reads the same element of the tensor and no other.
  bool follows(const Value& tensor) const;
};

using Launches = std::vector<Launch>;

// How many launches apart two may be that are joined.
inline constexpr size_t kReach = 24;

Launch op_launch(const Graph& graph, const OpRef& op);
Launch loops_launch(const Graph& graph, const std::vector<int>& anchors, loops::Lowered lowered);

// A kernel that takes the place of these members, given in order. It does not store `hidden` results.
// The caller sets its instance.
Launch join_launches(const std::vector<const Launch*>& members, const ValueSet& hidden = {});

// A member's operand or result, which may be a view, as the joined kernel sees it. `value` may be empty.
Window window_of(const Launch& joined, const Graph& graph, const Value& value);

// A member's loops. The schedule has a variable of the given name for each of the `handed` values.
Hook hook_of(const Launch& joined, const Launch& member, Hook::Scope scope, const ValueMap<std::string>& handed = {});

// How many launches read each stored tensor. The caller counts as one.
ValueMap<size_t> count_readers(const Launches& launches, const Graph& graph, const Values& outputs);

// Drops the launches that have been reset, once joined into others.
void drop_joined(Launches& launches);

}  // namespace fulmen::kernels
