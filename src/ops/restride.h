#pragma once

#include "ops/prims.h"

namespace fulmen::ops {

// A view with these strides for the dimensions of size 1, from which PyTorch guesses whether channels come last.
inline Value restride_ones(Builder& b, const Value& x, const Shape& strides) {
  TensorType type{x.dtype(), x.device(), x.sizes(), strides};
  require(strides.size() == x.sizes().size() && same_layout(type, x.type()));
  Op view = b.draft(prims::kPermute, {x, all_dims(x.rank())});
  Value result = view.results.emplace_back(b.new_value(std::move(type)));
  b.append(std::move(view));
  return result;
}

}  // namespace fulmen::ops
