#pragma once

#include "ir/trace.h"

namespace fulmen {

// Which values are views of which. A root is a value that owns its memory, as far as the trace shows.
class Aliases {
 public:
  Aliases() = default;
  explicit Aliases(const Trace& trace);

  // Notes the views that an op makes, those in its body too.
  void add(const OpRef& op);

  // The op that makes `value` from its first argument, or null for a root.
  const OpRef& view_op(const Value& value) const;
  Value root(const Value& value) const;

  // The view ops that lead from the root to `value`.
  std::vector<OpRef> path(const Value& value) const;

 private:
  struct View {
    OpRef op;
    Value root;
  };
  ValueMap<View> views_;
};

// The roots that the trace's library ops read.
ValueSet library_operands(const Trace& trace, const Aliases& aliases);

// Those, and the roots that it returns: what no fusion can keep out of memory.
ValueSet needed_in_memory(const Trace& trace, const Aliases& aliases);

inline bool is_view(const Op& op) { return op.is(Family::kView) || op.has(kAliases); }

}  // namespace fulmen
