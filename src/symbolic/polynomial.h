#pragma once

#include "symbolic/atom.h"

namespace fulmen {

// The expression that gives `a` when multiplied by `b`, if there is one: `s0 * s1 - s0` by `s1 - 1` gives `s0`.
std::optional<Expr> polynomial_quotient(const Expr& a, const Expr& b);

// The quotient of those parts of `expr` that a symbolic divisor divides exactly.
Expr partial_quotient(const Expr& expr, const Expr& divisor);

// The largest constant that divides every multiple and the constant part. It is 0 for 0.
int64_t content(const Expr& expr);

struct Summand {
  Expr coefficient;  // Made of symbols.
  Expr atoms;        // A product of atoms that have other variables, or 1.
};

// `expr` as a sum in which no product of atoms occurs twice.
std::vector<Summand> collect_indices(const Expr& expr);

}  // namespace fulmen
