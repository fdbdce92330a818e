#include "symbolic/polynomial.h"

#include <algorithm>
#include <numeric>

namespace fulmen {
namespace {

// Sums rejoin digits as they are formed, so a long division is not certain to end.
constexpr int kMostQuotientTerms = 64;

struct Monomial {
  int64_t factor;
  std::vector<AtomRef> atoms;
};

// An order that multiplying both sides by the same monomial keeps.
bool is_lower(const Monomial& a, const Monomial& b) {
  if (a.atoms.size() != b.atoms.size()) return a.atoms.size() < b.atoms.size();
  return std::ranges::lexicographical_compare(a.atoms, b.atoms, {}, &Atom::hash, &Atom::hash);
}

Monomial leading_term(const Expr& expr) {
  Monomial leading{expr.constant_part(), {}};
  for (const auto& [factor, atom] : expr.multiples()) {
    if (Monomial term{factor, factors(atom)}; is_lower(leading, term)) leading = std::move(term);
  }
  return leading;
}

std::optional<Expr> divide(Monomial a, const Monomial& b) {
  if (b.factor != -1 && a.factor % b.factor != 0) return std::nullopt;
  for (const AtomRef& wanted : b.atoms) {
    auto found = std::ranges::find_if(a.atoms, [&](const AtomRef& atom) { return same_atom(*atom, *wanted); });
    if (found == a.atoms.end()) return std::nullopt;
    a.atoms.erase(found);
  }
  Expr quotient = floor_div(a.factor, b.factor);
  for (const AtomRef& atom : a.atoms) quotient = quotient * to_expr(atom);
  return quotient;
}

bool has_factor(const Expr& expr, const Atom& wanted) {
  return std::ranges::any_of(expr.multiples(), [&](const Multiple& multiple) {
    return std::ranges::any_of(factors(multiple.atom), [&](const AtomRef& atom) { return same_atom(*atom, wanted); });
  });
}

std::vector<Summand> collect(const Expr& expr, const std::function<bool(const Atom&)>& is_coefficient) {
  std::vector<Summand> summands;
  if (expr.constant_part() != 0) summands.push_back({expr.constant_part(), 1});
  for (const auto& [factor, product] : expr.multiples()) {
    Summand next{factor, 1};
    for (const AtomRef& atom : factors(product)) {
      Expr& side = is_coefficient(*atom) ? next.coefficient : next.atoms;
      side = side * to_expr(atom);
    }
    auto found = std::ranges::find(summands, next.atoms, &Summand::atoms);
    if (found == summands.end()) {
      summands.push_back(std::move(next));
    } else {
      found->coefficient = found->coefficient + next.coefficient;
    }
  }
  return summands;
}

}  // namespace

std::optional<Expr> polynomial_quotient(const Expr& a, const Expr& b) {
  if (b.is_constant()) {
    bool divides = b.constant_part() != 0 && content(a) % b.constant_part() == 0;
    return divides ? std::optional(floor_div(a, b)) : std::nullopt;
  }
  Monomial divisor = leading_term(b);
  Expr quotient = 0;
  Expr rest = a;
  for (int count = 0; count < kMostQuotientTerms; ++count) {
    Monomial leading = leading_term(rest);
    if (leading.factor == 0) return quotient;
    std::optional<Expr> term = divide(std::move(leading), divisor);
    if (!term) break;
    quotient = quotient + *term;
    rest = rest - *term * b;
  }
  return std::nullopt;
}

Expr partial_quotient(const Expr& expr, const Expr& divisor) {
  Expr quotient = 0;
  if (divisor.constant_part() == 0 && divisor.multiples().size() == 1) {
    Monomial only = leading_term(divisor);
    for (const auto& [factor, atom] : expr.multiples()) {
      quotient = quotient + divide({factor, factors(atom)}, only).value_or(0);
    }
    return quotient;
  }
  for (const auto& [coefficient, atoms] : collect(expr, [&](const Atom& atom) { return has_factor(divisor, atom); })) {
    quotient = quotient + polynomial_quotient(coefficient, divisor).value_or(0) * atoms;
  }
  return quotient;
}

int64_t content(const Expr& expr) {
  auto size = [](int64_t value) { return value < 0 ? 0 - static_cast<uint64_t>(value) : static_cast<uint64_t>(value); };
  uint64_t common = size(expr.constant_part());
  for (const Multiple& multiple : expr.multiples()) common = std::gcd(common, size(multiple.factor));
  return static_cast<int64_t>(common > INT64_MAX ? common / 2 : common);
}

std::vector<Summand> collect_indices(const Expr& expr) {
  return collect(expr, [](const Atom& atom) { return atom.is_fixed; });
}

}  // namespace fulmen
