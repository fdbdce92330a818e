#pragma once

#include "ops/attention.h"

namespace fulmen {

// Finds keys and values that a program copies for each head of a group.
class RepeatedHeads {
 public:
  // `watched` has the values whose own gradient can be asked for, which must therefore not go around them.
  RepeatedHeads(const Trace& trace, const ValueSet& watched) : made_by_(producers(trace)), watched_(watched) {}

  // Has `a` read the originals, if its keys and values are both such copies. `call` is the op that reads them.
  // For each copy, `body` gets the ops that make it again from the original, and it is replaced there.
  bool read_originals(ops::Attention& a, Builder& b, Rewriter& body, const Op& call, bool needs_gradient) const;

 private:
  std::vector<const Op*> repetition(const Value& x, const Op& call, bool needs_gradient) const;

  ValueMap<const Op*> made_by_;
  const ValueSet& watched_;
};

// Eager saves a tensor made from `x`, so `x` may be overwritten before backward. CSE removes the copy that says so.
Value unsaved(Builder& b, const Value& x);

}  // namespace fulmen
