#include "symbolic/polynomial.h"

#include <algorithm>

#include "symbolic/atom.h"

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

}  // namespace

std::optional<Expr> polynomial_quotient(const Expr& a, const Expr& b) {
  Monomial divisor = leading_term(b);
  if (divisor.factor == 0) return std::nullopt;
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

}  // namespace fulmen
