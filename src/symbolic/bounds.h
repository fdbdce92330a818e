#pragma once

#include "symbolic/expr.h"

// Index variables whose bounds are sizes, and what follows from those bounds.
namespace fulmen {

// A variable in [0, limit). The limit is made of symbols, and is positive wherever the variable is used.
Expr index_variable(std::string name, const Expr& limit);

// Says no if it cannot tell. It asks no `Assumptions`.
bool is_never_negative(const Expr& expr);

// A bound on the absolute value of everything computed while evaluating `expr` with these symbols, in any order.
int64_t magnitude(const Expr& expr, std::span<const int64_t> numbers);

}  // namespace fulmen
