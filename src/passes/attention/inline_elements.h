#pragma once

#include "ops/attention.h"

namespace fulmen {

// Turns the ops that compute a tensor the size of attention's scores into a function of one element, so that it is
// never stored. What varies along only the queries or only the keys is small, and is captured.
// Gives nothing where the function would be too long, or where a captured tensor that is the same for all of a head's
// scores needs a gradient.
class ElementInliner {
 public:
  ElementInliner(const Trace& trace, const ValueSet& active, const ValueSet& watched);

  // Of a boolean tensor that broadcasts to the scores.
  std::optional<Subtrace> mask_function(const Value& mask) const;

  // Of a tensor that is added to the scores.
  std::optional<Subtrace> bias_function(const Value& bias) const;

  // Of a tensor in which each element follows from the same one of `scores`. The dimensions of both before the last two
  // are the batch and the heads of `sizes`, in any grouping. If the scores have a bias, the function adds it.
  struct Scores {
    Value scores, bias;
    Shape sizes;
  };
  std::optional<Subtrace> score_function(const Value& result, const Scores& scores) const;

  // `where(condition, otherwise, number)`, if that is what `x` is. It looks through copies, broadcasts and casts.
  struct Filled {
    Value condition;
    Arg otherwise;  // A number too, if it is the same everywhere.
    double number;
  };
  std::optional<Filled> as_filled(const Value& x) const;

  // The number that all of its elements are, or else `x`.
  Arg uniform(const Arg& x) const;

  // Whether it is outside all bodies.
  bool is_visible(const Value& x) const { return visible_.contains(x); }

  // Whether the gradient of `x`, if it has one, goes to its maker's operands by that primitive's own rule.
  bool has_plain_gradient(const Value& x) const;

  // The primitive that gives the value, wherever that is nested. Null for an input.
  const Op* maker(const Value& x) const { return makers_.contains(x) ? makers_.at(x) : nullptr; }

 private:
  class Function;

  void note(const Op& op, bool has_rule);
  bool needs_gradient(const Value& x) const;

  const ValueSet& active_;
  const ValueSet& watched_;
  ValueMap<const Op*> makers_;
  ValueSet visible_;      // Outside all bodies.
  ValueSet inlinable_;    // Its maker works element by element, on operands that are visible or inlinable.
  ValueSet tensor_free_;  // It follows from positions and numbers alone.
  ValueSet reached_;      // An operand of its maker needs a gradient.
  ValueSet under_rule_;   // Its gradient does not come from its maker.
};

// Whether the op gives its operand's elements in their order, with the same last two dimensions.
bool keeps_matrices(const Op& op);

}  // namespace fulmen
