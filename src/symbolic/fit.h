#pragma once

#include "symbolic/expr.h"

namespace fulmen {

struct Observation {
  Numbers numbers;
  int64_t value;
};

// An expression that gives every observed value: a constant, or a sum, product or rounded quotient of `parts`.
// `observe` makes one more observation, if it can, where those given leave a rounding open.
std::optional<Expr> fit(std::vector<Observation> observations, const std::vector<Expr>& parts,
                        const std::function<std::optional<int64_t>(const Numbers&)>& observe);

}  // namespace fulmen
