#pragma once

#include "ops/attention.h"

namespace fulmen {

// Turns the ops that compute a tensor the size of attention's scores into a function of one element, so that it is
// never stored. What varies along only the queries or only the keys is small, and is captured.
// Gives nothing where a captured tensor would need a gradient, or the function would be too long.
class ElementInliner {
 public:
  ElementInliner(const Trace& trace, const ValueSet& active);

  // Of a boolean tensor that broadcasts to the scores.
  std::optional<Subtrace> mask_function(const Value& mask) const;

  // Of a tensor that is added to the scores.
  std::optional<Subtrace> bias_function(const Value& bias) const;

  // Of a tensor in which each element follows from the same one of `scores`.
  std::optional<Subtrace> score_function(const Value& result, const Value& scores) const;

  // `where(condition, otherwise, number)`, if that is what `x` is. It looks through copies, broadcasts and casts.
  struct Filled {
    Value condition;
    Arg otherwise;  // A number too, if it is the same everywhere.
    double number;
  };
  std::optional<Filled> as_filled(const Value& x) const;

  // The primitive that gives the value, wherever that is nested. Null for an input.
  const Op* maker(const Value& x) const { return makers_.contains(x) ? makers_.at(x) : nullptr; }

 private:
  class Function;

  void note(const Op& op, bool has_rule);
  Arg uniform(const Arg& x) const;

  const ValueSet& active_;
  ValueMap<const Op*> makers_;
  ValueSet visible_;      // Outside all bodies.
  ValueSet inlinable_;    // Its maker works element by element, on operands that are visible or inlinable.
  ValueSet tensor_free_;  // It follows from positions and numbers alone.
  ValueSet under_rule_;   // Its gradient does not come from its maker.
};

}  // namespace fulmen
