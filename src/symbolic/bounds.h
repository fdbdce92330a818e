#pragma once

#include "symbolic/expr.h"

// Index variables whose bounds are sizes, and how large expressions can get.
namespace fulmen {

// A variable in [0, limit). The limit is made of symbols, and is positive wherever the variable is used.
Expr index_variable(std::string name, const Expr& limit);

// Says no if it cannot tell. It asks no `Assumptions`.
bool is_never_negative(const Expr& expr);

// The largest magnitude for 32-bit arithmetic. It leaves room for the threads that overshoot an axis.
inline constexpr int64_t kMaxNarrowIndex = (int64_t{1} << 31) - (1 << 20);

// A bound on the absolute value of everything computed while evaluating `expr` in any order, or `kUnbounded`.
// It holds for any values of the symbols, or for those given.
int64_t magnitude(const Expr& expr);
int64_t magnitude(const Expr& expr, std::span<const int64_t> numbers);

}  // namespace fulmen
