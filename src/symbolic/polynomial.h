#pragma once

#include "symbolic/expr.h"

namespace fulmen {

// The expression that gives `a` when multiplied by `b`, if there is one: `s0 * s1 - s0` by `s1 - 1` gives `s0`.
std::optional<Expr> polynomial_quotient(const Expr& a, const Expr& b);

}  // namespace fulmen
