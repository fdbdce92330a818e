#pragma once

#include "ir/builder.h"

namespace fulmen {

// The gradients of slices of one tensor that do not overlap. They are laid side by side, which costs far less than
// padding each to the tensor's size and adding them up.
class SliceGradients {
 public:
  // `slice` is a prims::kSlice.
  static bool can_hold(const Op& slice, const Value& gradient);
  bool is_apart_from(const Op& slice) const;
  void add(const Op& slice, const Value& gradient);

  bool has_elements() const { return !pieces_.empty(); }

  // Their sum, as a gradient of `whole`.
  Value join(Builder& b, const Value& whole) const;

 private:
  struct Piece {
    Expr start, end;
    Value gradient;
  };

  int dim_ = 0;
  std::vector<Piece> pieces_;  // In order along `dim_`.
  SourceLine line_;
  Args lone_;  // Of the prims::kUpdateSlice that pads the only piece, or else an empty one.
};

}  // namespace fulmen
