// Floor division and remainder. Index arithmetic is mostly numbers taken apart into digits and put together
// again, so the rules here aim to cancel those two against each other.
#include <algorithm>
#include <numeric>
#include <optional>

#include "base/error.h"
#include "symbolic/atom.h"

namespace fulmen {
namespace {

int64_t quotient_of(int64_t a, int64_t b) { return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0); }
int64_t remainder_of(int64_t a, int64_t b) { return a % b != 0 && (a < 0) != (b < 0) ? a % b + b : a % b; }

Range quotient_range(Range range, int64_t divisor) {
  return {range.low == -kUnbounded ? -kUnbounded : quotient_of(range.low, divisor),
          range.high == kUnbounded ? kUnbounded : quotient_of(range.high, divisor)};
}

bool has_constant_divisor(const Atom& atom, Atom::Kind kind) { return atom.kind == kind && atom.right.is_constant(); }

// An expression as `whole * unit + rest`.
struct Parts {
  Expr whole;
  Expr rest;
  int64_t unit = 0;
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
  return {Expr::sum(carry, std::move(whole)), left - carry * unit, unit};
}

bool is_digit(const Parts& parts) { return parts.rest.range().low >= 0 && parts.rest.range().high < parts.unit; }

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

Expr divide_by_constant(const Expr& expr, int64_t divisor) {
  Parts parts = split(expr, divisor);
  if (is_digit(parts)) return parts.whole;
  const Expr& rest = parts.rest;
  if (std::optional<Parts> low = split_low_digit(rest, divisor)) {
    return parts.whole + floor_div(low->whole, divisor / low->unit);
  }
  const Atom* only = as_atom(rest - rest.constant_part());
  if (only != nullptr && has_constant_divisor(*only, Atom::kQuotient) && only->right.value() < kUnbounded / divisor) {
    return parts.whole + floor_div(only->left + only->right * rest.constant_part(), only->right * divisor);
  }
  if (only != nullptr && rest.constant_part() == 0 && has_constant_divisor(*only, Atom::kRemainder) &&
      only->right.value() % divisor == 0) {
    return parts.whole + floor_mod(floor_div(only->left, divisor), only->right.value() / divisor);
  }
  return parts.whole + make_atom(Atom::kQuotient, rest, divisor, quotient_range(rest.range(), divisor));
}

Expr remainder_by_constant(const Expr& expr, int64_t divisor) {
  Parts parts = split(expr, divisor);
  const Expr& rest = parts.rest;
  if (is_digit(parts)) return rest;
  if (std::optional<Parts> low = split_low_digit(rest, divisor)) {
    return floor_mod(low->whole, divisor / low->unit) * low->unit + low->rest;
  }
  for (const auto& [factor, atom] : rest.multiples()) {
    if (!has_constant_divisor(*atom, Atom::kRemainder)) continue;
    if (atom->right.value() % (divisor / std::gcd(divisor, factor)) != 0) continue;
    // Built as a plain sum, since joining digits could bring the inner remainder back.
    std::vector<Multiple> multiples(rest.multiples().begin(), rest.multiples().end());
    multiples.push_back({-factor, atom});
    for (const Multiple& inner : atom->left.multiples()) multiples.push_back({inner.factor * factor, inner.atom});
    return floor_mod(Expr::sum(rest.constant_part() + atom->left.constant_part() * factor, multiples), divisor);
  }
  return make_atom(Atom::kRemainder, rest, divisor, {0, divisor - 1});
}

// `multiple / divisor`, if that is exact for all values.
std::optional<Expr> exact_quotient(const Multiple& multiple, const Multiple& divisor) {
  if (multiple.factor % divisor.factor != 0) return std::nullopt;
  std::vector<AtomRef> remaining = factors(multiple.atom);
  for (const AtomRef& wanted : factors(divisor.atom)) {
    auto found = std::ranges::find_if(remaining, [&](const AtomRef& atom) { return same_atom(*atom, *wanted); });
    if (found == remaining.end()) return std::nullopt;
    remaining.erase(found);
  }
  Expr quotient = multiple.factor / divisor.factor;
  for (const AtomRef& atom : remaining) quotient = quotient * to_expr(atom);
  return quotient;
}

// The quotient and the remainder for a divisor that is positive wherever the division is carried out.
std::pair<Expr, Expr> divide_by_symbolic(const Expr& expr, const Expr& divisor) {
  if (expr == divisor) return {1, 0};
  Expr whole = 0;
  if (divisor.constant_part() == 0 && divisor.multiples().size() == 1) {
    for (const Multiple& multiple : expr.multiples()) {
      whole = whole + exact_quotient(multiple, divisor.multiples()[0]).value_or(0);
    }
  }
  Expr rest = expr - whole * divisor;
  Range range = rest.range();
  if (rest == 0 || (range.low >= 0 && (divisor - rest).range().low > 0)) return {whole, rest};
  Range quotients{std::min<int64_t>(range.low, 0), std::max<int64_t>(range.high, 0)};
  return {whole + make_atom(Atom::kQuotient, rest, divisor, quotients),
          make_atom(Atom::kRemainder, rest, divisor, {0, divisor.range().high - 1})};
}

bool contains(const Expr& expr, const Multiple& wanted) {
  return std::ranges::any_of(expr.multiples(), [&](const Multiple& multiple) {
    return multiple.factor == wanted.factor && same_atom(*multiple.atom, *wanted.atom);
  });
}

// `expr` with `(high * base + low) * factor` replaced by `joined() * factor`, if it holds all of `high`.
template <class Joined>
std::optional<Expr> replace_digits(const Expr& expr, const Multiple& low, const Expr& high, Joined joined) {
  if (high.is_constant()) return std::nullopt;
  int64_t weight = low.factor * low.atom->right.value();
  for (const auto& [factor, atom] : high.multiples()) {
    if (!contains(expr, {factor * weight, atom})) return std::nullopt;
  }
  std::vector<Multiple> multiples(expr.multiples().begin(), expr.multiples().end());
  for (const auto& [factor, atom] : high.multiples()) multiples.push_back({-factor * weight, atom});
  multiples.push_back({-low.factor, low.atom});
  Expr others = Expr::sum(expr.constant_part() - high.constant_part() * weight, std::move(multiples));
  return join_digits(others) + joined() * low.factor;
}

}  // namespace

Expr join_digits(const Expr& expr) {
  for (const Multiple& low : expr.multiples()) {
    if (!has_constant_divisor(*low.atom, Atom::kRemainder)) continue;
    const Expr& number = low.atom->left;
    int64_t base = low.atom->right.value();
    auto may_be_next = [&](const Multiple& next) {
      return next.atom->kind != Atom::kVariable && next.factor % base == 0 && next.factor / base == low.factor;
    };
    if (base == 1 || std::ranges::none_of(expr.multiples(), may_be_next)) continue;
    Expr high = floor_div(number, base);
    if (auto joined = replace_digits(expr, low, high, [&] { return number; })) return *joined;
    for (const Multiple& next : expr.multiples()) {
      if (!may_be_next(next) || !has_constant_divisor(*next.atom, Atom::kRemainder)) continue;
      Expr digit = floor_mod(high, next.atom->right);
      if (as_atom(digit) == nullptr || !same_atom(*as_atom(digit), *next.atom)) continue;
      // Made as it stands: simplifying could take the number apart again.
      int64_t period = next.atom->right.value() * base;
      auto both = [&] { return make_atom(Atom::kRemainder, number, period, {0, period - 1}); };
      if (auto joined = replace_digits(expr, low, digit, both)) return *joined;
    }
  }
  return expr;
}

Expr floor_div(const Expr& a, const Expr& b) {
  if (!b.is_constant()) return divide_by_symbolic(a, b).first;
  int64_t divisor = b.constant_;
  FULMEN_CHECK(divisor != 0, "division by zero");
  if (divisor == 1 || divisor == -1) return a * divisor;
  if (a.is_constant()) return quotient_of(a.constant_, divisor);
  return divisor > 0 ? divide_by_constant(a, divisor) : divide_by_constant(a * -1, -divisor);
}

Expr floor_mod(const Expr& a, const Expr& b) {
  if (!b.is_constant()) return divide_by_symbolic(a, b).second;
  int64_t divisor = b.constant_;
  FULMEN_CHECK(divisor != 0, "division by zero");
  if (divisor == 1 || divisor == -1) return 0;
  if (a.is_constant()) return remainder_of(a.constant_, divisor);
  return divisor > 0 ? remainder_by_constant(a, divisor) : remainder_by_constant(a * -1, -divisor) * -1;
}

}  // namespace fulmen
