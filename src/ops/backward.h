#pragma once

#include "ir/builder.h"

namespace fulmen {

// What a derivative rule works with. A rule may repeat parts of the forward computation: CSE finds the originals.
struct Backward {
  Builder& builder;
  const Op& op;
  Values cotangents;  // One for each result, empty where it is zero. Not all are empty.
  std::function<bool(const Value&)> wants;
  std::function<void(const Value& operand, const Value& gradient)> accumulate;
  std::function<void(Backward&)> pytorch_formula;

  const Arg& operator[](size_t position) const { return op.args[position]; }
  const Value& grad() const { return cotangents[0]; }
  const Value& result() const { return op.results[0]; }

  // Adds to an operand's gradient if it needs one, summing over broadcast dimensions and converting as autograd does.
  void give(const Arg& operand, const std::function<Value()>& gradient);
};

// The rule of a composite whose body cannot be differentiated.
inline void by_pytorch_formula(Backward& d) { d.pytorch_formula(d); }

}  // namespace fulmen
