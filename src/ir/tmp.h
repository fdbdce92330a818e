#pragma once
#include <algorithm>
#include "ir/type.h"
namespace fulmen {
inline bool is_symbolic(const TensorType& type) {
  return !std::ranges::all_of(type.sizes, &Expr::is_constant) || !std::ranges::all_of(type.strides, &Expr::is_constant);
}
}
