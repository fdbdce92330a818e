#pragma once

#include "base/error.h"
#include "symbolic/expr.h"

// An expression is exact or is not made at all, and making one takes bounded time.
namespace fulmen {

// A number needs more than 64 bits, or an expression would be too long.
struct Inexpressible : Unsupported {
  using Unsupported::Unsupported;
};

__extension__ using Wide = __int128;

[[noreturn]] void refuse_overflow();

inline int64_t checked_add(int64_t a, int64_t b) {
  if (__builtin_add_overflow(a, b, &a)) refuse_overflow();
  return a;
}

inline int64_t checked_subtract(int64_t a, int64_t b) {
  if (__builtin_sub_overflow(a, b, &a)) refuse_overflow();
  return a;
}

inline int64_t checked_multiply(int64_t a, int64_t b) {
  if (__builtin_mul_overflow(a, b, &a)) refuse_overflow();
  return a;
}

// These two round as Python does.
template <class Integer>
Integer quotient_of(Integer a, Integer b) {
  return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
}

template <class Integer>
Integer remainder_of(Integer a, Integer b) {
  return a % b != 0 && (a < 0) != (b < 0) ? a % b + b : a % b;
}

// How many atoms it has when written out. Any walk over it takes that many steps, however much it shares.
size_t length_of(const Expr& expr);

void refuse_if_too_long(size_t length);

// Whether a size or a number is so long that nothing more should be built on it.
bool is_unwieldy(const Expr& expr);

// Whether multiplying them out, as strides and counts of elements do, would give too many terms.
bool have_unwieldy_product(std::span<const Expr> sizes);

// Counts the rewrites that one rewrite sets off.
class RewriteBudget {
 public:
  RewriteBudget();
  RewriteBudget(const RewriteBudget&) = delete;
  RewriteBudget& operator=(const RewriteBudget&) = delete;
  ~RewriteBudget();

  bool is_spent() const { return is_spent_; }

 private:
  bool is_spent_;
};

// For a rewrite that the caller can do without. Gives nothing if it is inexpressible, or one of too many.
template <class Rewrite>
std::optional<Expr> attempt(const Rewrite& rewrite) {
  RewriteBudget budget;
  if (budget.is_spent()) return std::nullopt;
  try {
    return rewrite();
  } catch (const Inexpressible&) {
    return std::nullopt;
  }
}

}  // namespace fulmen
