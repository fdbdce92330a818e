// Floor division and remainder. Index arithmetic is mostly numbers taken apart into digits and put together
// again, so the rules here aim to cancel those two against each other. Joining them is in digits.cpp.
#include <algorithm>
#include <numeric>
#include <optional>

#include "base/error.h"
#include "symbolic/bounds.h"
#include "symbolic/limits.h"
#include "symbolic/polynomial.h"

namespace fulmen {
namespace {

Range quotient_range(Range range, int64_t divisor) {
  return {range.low == -kUnbounded ? -kUnbounded : quotient_of(range.low, divisor),
          range.high == kUnbounded ? kUnbounded : quotient_of(range.high, divisor)};
}

Expr make_quotient(const Expr& expr, const Expr& divisor) {
  Range range = expr.range();
  return make_atom(Atom::kQuotient, expr, divisor,
                   divisor.is_constant() ? quotient_range(range, divisor.constant_part())
                                         : Range{std::min<int64_t>(range.low, 0), std::max<int64_t>(range.high, 0)});
}

// An expression as `whole * unit + rest`.
struct Parts {
  Expr whole;
  Expr rest;
  Expr unit;
};

// Takes out what `unit` visibly divides, and as many whole units as the range of the rest allows.
Parts split(const Expr& expr, int64_t unit) {
  std::vector<Multiple> whole;
  std::vector<Multiple> rest;
  for (const auto& [factor, atom] : expr.multiples()) {
    if (factor % unit == 0) {
      whole.push_back({factor / unit, atom});
    } else {
      rest.push_back({factor, atom});
    }
  }
  Expr left = whole.empty() ? expr : Expr::sum(expr.constant_part(), std::move(rest));
  Range units = quotient_range(left.range(), unit);
  int64_t carry = units.low == units.high ? units.low : quotient_of(expr.constant_part(), unit);
  return {Expr::sum(carry, std::move(whole)), left - checked_multiply(carry, unit), unit};
}

Parts split_by_symbolic(const Expr& expr, const Expr& unit) {
  Expr whole = partial_quotient(expr, unit);
  return {whole, expr - whole * unit, unit};
}

bool is_digit(const Parts& parts) {
  if (parts.unit.is_constant()) {
    return parts.rest.range().low >= 0 && parts.rest.range().high < std::min(parts.unit.constant_part(), kUnbounded);
  }
  return is_never_negative(parts.rest) && is_never_negative(parts.unit - 1 - parts.rest);
}

// Finds a factor of `divisor` below which the expression has a digit of its own.
std::optional<Parts> split_low_digit(const Expr& expr, int64_t divisor) {
  std::vector<int64_t> sizes;
  for (const Multiple& multiple : expr.multiples()) sizes.push_back(std::abs(multiple.factor));
  std::ranges::sort(sizes, std::greater<>());
  int64_t unit = divisor;
  for (int64_t size : sizes) {
    unit = std::gcd(unit, size);
    if (unit == 1) break;
    if (Parts parts = split(expr, unit); is_digit(parts)) return parts;
  }
  return std::nullopt;
}

std::optional<Parts> split_low_digit(const Expr& expr, const Expr& divisor) {
  for (const auto& [unit, atoms] : collect_indices(expr)) {
    if (unit.is_constant() || atoms.is_constant() || unit == divisor || !polynomial_quotient(divisor, unit)) continue;
    if (Parts parts = split_by_symbolic(expr, unit); is_digit(parts)) return parts;
  }
  return split_low_digit(expr, content(divisor));
}

// The quotient, if `expr` is itself a quotient, or a remainder by a multiple of the divisor.
std::optional<Expr> divide_again(const Expr& expr, const Expr& divisor) {
  Expr varying = expr - expr.constant_part();
  const Atom* only = as_atom(varying);
  if (only == nullptr) return std::nullopt;
  if (only->kind == Atom::kQuotient && content(only->right) < kUnbounded / content(divisor)) {
    return floor_div(only->left + only->right * expr.constant_part(), only->right * divisor);
  }
  if (only->kind != Atom::kRemainder || expr.constant_part() != 0) return std::nullopt;
  std::optional<Expr> count = polynomial_quotient(only->right, divisor);
  return count ? std::optional(floor_mod(floor_div(only->left, divisor), *count)) : std::nullopt;
}

Expr divide_by_constant(const Expr& expr, int64_t divisor) {
  Parts parts = split(expr, divisor);
  if (is_digit(parts)) return parts.whole;
  const Expr& rest = parts.rest;
  if (std::optional<Parts> low = split_low_digit(rest, divisor)) {
    return parts.whole + floor_div(low->whole, floor_div(divisor, low->unit));
  }
  if (std::optional<Expr> quotient = divide_again(rest, divisor)) return parts.whole + *quotient;
  // A size that is rounded up has one form, whose factors are positive.
  if (is_fixed(rest) && rest.multiples()[0].factor < 0) return parts.whole - floor_div(divisor - 1 - rest, divisor);
  return parts.whole + make_quotient(rest, divisor);
}

// Equal to `expr` modulo `divisor`, with one remainder replaced by its dividend.
Expr without_remainder(const Expr& expr, const Multiple& remainder, int64_t divisor) {
  auto scaled = [&](int64_t number) { return static_cast<int64_t>(Wide{number} * remainder.factor % divisor); };
  // Built as a plain sum, since joining digits could bring the remainder back.
  std::vector<Multiple> multiples(expr.multiples().begin(), expr.multiples().end());
  multiples.push_back({-remainder.factor, remainder.atom});
  const Expr& dividend = remainder.atom->left;
  for (const auto& [factor, atom] : dividend.multiples()) multiples.push_back({scaled(factor), atom});
  return Expr::sum(checked_add(expr.constant_part(), scaled(dividend.constant_part())), std::move(multiples));
}

Expr remainder_by_constant(const Expr& expr, int64_t divisor) {
  Parts parts = split(expr, divisor);
  const Expr& rest = parts.rest;
  if (is_digit(parts)) return rest;
  if (std::optional<Parts> low = split_low_digit(rest, divisor)) {
    return floor_mod(low->whole, floor_div(divisor, low->unit)) * low->unit + low->rest;
  }
  for (const auto& [factor, atom] : rest.multiples()) {
    if (atom->kind != Atom::kRemainder) continue;
    if (content(atom->right) % (divisor / std::gcd(divisor, factor)) != 0) continue;
    Expr shorter = without_remainder(rest, {factor, atom}, divisor);
    // One remainder less is not worth wider arithmetic.
    if (magnitude(shorter) <= std::max(magnitude(rest), kMaxNarrowIndex)) return floor_mod(shorter, divisor);
  }
  return make_remainder(rest, divisor);
}

// A divisor that is not a constant is positive wherever the division is carried out.
Expr divide_by_symbolic(const Expr& expr, const Expr& divisor) {
  Parts parts = split_by_symbolic(expr, divisor);
  const Expr& rest = parts.rest;
  if (rest == 0 || is_digit(parts)) return parts.whole;
  if (std::optional<Parts> low = split_low_digit(rest, divisor)) {
    if (auto count = polynomial_quotient(divisor, low->unit)) return parts.whole + floor_div(low->whole, *count);
  }
  if (std::optional<Expr> quotient = divide_again(rest, divisor)) return parts.whole + *quotient;
  return parts.whole + make_quotient(rest, divisor);
}

Expr remainder_by_symbolic(const Expr& expr, const Expr& divisor) {
  Parts parts = split_by_symbolic(expr, divisor);
  const Expr& rest = parts.rest;
  if (rest == 0 || is_digit(parts)) return rest;
  if (std::optional<Parts> low = split_low_digit(rest, divisor)) {
    if (auto count = polynomial_quotient(divisor, low->unit))
      return floor_mod(low->whole, *count) * low->unit + low->rest;
  }
  const Atom* only = as_atom(rest);
  if (only != nullptr && only->kind == Atom::kRemainder && polynomial_quotient(only->right, divisor)) {
    return floor_mod(only->left, divisor);
  }
  return make_remainder(rest, divisor);
}

}  // namespace

Expr make_remainder(const Expr& expr, const Expr& divisor) {
  int64_t limit = std::max<int64_t>(divisor.range().high, 1);
  return make_atom(Atom::kRemainder, expr, divisor, {0, limit >= kUnbounded ? kUnbounded : limit - 1});
}

Expr floor_div(const Expr& a, const Expr& b) {
  if (b.is_constant()) {
    int64_t divisor = b.constant_;
    FULMEN_CHECK(divisor != 0, "division by zero");
    if (divisor == 1 || divisor == -1) return a * divisor;
    if (a.is_constant()) return quotient_of(a.constant_, divisor);
    if (divisor < 0) return floor_div(0 - a, 0 - b);
  }
  std::optional<Expr> simpler =
      attempt([&] { return b.is_constant() ? divide_by_constant(a, b.constant_) : divide_by_symbolic(a, b); });
  return simpler ? *std::move(simpler) : make_quotient(a, b);
}

Expr floor_mod(const Expr& a, const Expr& b) {
  if (b.is_constant()) {
    int64_t divisor = b.constant_;
    FULMEN_CHECK(divisor != 0, "division by zero");
    if (divisor == 1 || divisor == -1) return 0;
    if (a.is_constant()) return remainder_of(a.constant_, divisor);
    if (divisor < 0) return 0 - floor_mod(0 - a, 0 - b);
  }
  std::optional<Expr> simpler =
      attempt([&] { return b.is_constant() ? remainder_by_constant(a, b.constant_) : remainder_by_symbolic(a, b); });
  return simpler ? *std::move(simpler) : make_remainder(a, b);
}

}  // namespace fulmen
