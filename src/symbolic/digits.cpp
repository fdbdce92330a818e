// Puts together the digits that division took apart. Their bases and weights may be symbolic.
#include <algorithm>

#include "symbolic/limits.h"
#include "symbolic/polynomial.h"

namespace fulmen {
namespace {

bool is_division(const Atom& atom) { return atom.kind == Atom::kQuotient || atom.kind == Atom::kRemainder; }

// The quotients and remainders that `expr` is a polynomial in.
void collect_divisions(const Expr& expr, std::vector<const AtomRef*>& found) {
  for (const auto& [factor, atom] : expr.multiples()) {
    if (atom->kind == Atom::kProduct) {
      collect_divisions(atom->left, found);
      collect_divisions(atom->right, found);
    } else if (is_division(*atom)) {
      auto is_this = [&, &atom = atom](const AtomRef* other) { return same_atom(**other, *atom); };
      if (std::ranges::none_of(found, is_this)) found.push_back(&atom);
    }
  }
}

Expr weight_of(const Expr& expr, const AtomRef& digit) {
  int64_t constant = 0;
  bool has_products = false;
  for (const auto& [factor, atom] : expr.multiples()) {
    has_products |= atom->kind == Atom::kProduct;
    if (same_atom(*atom, *digit)) constant = factor;
  }
  return has_products ? partial_quotient(expr, to_expr(digit)) : constant;
}

bool contains(const Expr& expr, const Multiple& wanted) {
  return std::ranges::any_of(expr.multiples(), [&](const Multiple& multiple) {
    return multiple.factor == wanted.factor && same_atom(*multiple.atom, *wanted.atom);
  });
}

// `expr` without `(high * base + low) * weight`, if it holds all of `high`.
std::optional<Expr> without_digits(const Expr& expr, const AtomRef& low, const Expr& weight, const Expr& high) {
  if (high.is_constant()) return std::nullopt;
  Expr high_weight = weight * low->right;
  Expr varying = (high - high.constant_part()) * high_weight;
  if (!std::ranges::all_of(varying.multiples(), [&](const Multiple& wanted) { return contains(expr, wanted); })) {
    return std::nullopt;
  }
  // Built as a plain sum, since what is half taken out could be joined in another way.
  std::vector<Multiple> multiples(expr.multiples().begin(), expr.multiples().end());
  int64_t constant = expr.constant_part();
  for (const Expr& part : {varying, high_weight * high.constant_part(), to_expr(low) * weight}) {
    for (const auto& [factor, atom] : part.multiples()) multiples.push_back({-factor, atom});
    constant = checked_subtract(constant, part.constant_part());
  }
  return join_digits(Expr::sum(constant, std::move(multiples)));
}

Expr join_any(const Expr& expr, const std::vector<const AtomRef*>& digits) {
  std::vector<Expr> weights;
  weights.reserve(digits.size());
  for (const AtomRef* digit : digits) weights.push_back(weight_of(expr, *digit));
  for (size_t position = 0; position < digits.size(); ++position) {
    const AtomRef& low = *digits[position];
    if (low->kind != Atom::kRemainder || low->right == 1) continue;
    const Expr& weight = weights[position];
    Expr next_weight = weight * low->right;
    if (std::ranges::count(weights, next_weight) == 0) continue;
    Expr high = floor_div(low->left, low->right);
    if (std::optional<Expr> others = without_digits(expr, low, weight, high)) return *others + low->left * weight;
    for (size_t other = 0; other < digits.size(); ++other) {
      const Atom& next = **digits[other];
      if (weights[other] != next_weight || next.kind != Atom::kRemainder) continue;
      Expr digit = floor_mod(high, next.right);
      if (as_atom(digit) == nullptr || !same_atom(*as_atom(digit), next)) continue;
      if (std::optional<Expr> others = without_digits(expr, low, weight, digit)) {
        // Made as it stands: simplifying could take the number apart again.
        return *others + make_remainder(low->left, next.right * low->right) * weight;
      }
    }
  }
  return expr;
}

// For a size that is padded or cut to a multiple, and back. Writes `x % d` as `x - x // d * d` if terms then cancel.
Expr round_to_multiple(const Expr& expr) {
  for (const auto& [factor, atom] : expr.multiples()) {
    if (atom->kind != Atom::kRemainder || !atom->is_fixed || atom->left.is_constant()) continue;
    const Expr& dividend = atom->left;
    const Expr& divisor = atom->right;
    std::vector<Multiple> multiples(expr.multiples().begin(), expr.multiples().end());
    multiples.push_back({checked_subtract(0, factor), atom});
    int64_t constant = expr.constant_part();
    for (const Expr& part : {dividend, 0 - floor_div(dividend, divisor) * divisor}) {
      for (const Multiple& term : part.multiples())
        multiples.push_back({checked_multiply(factor, term.factor), term.atom});
      constant = checked_add(constant, checked_multiply(factor, part.constant_part()));
    }
    Expr other = Expr::sum(constant, std::move(multiples));
    if (other.multiples().size() < expr.multiples().size()) return join_digits(other);
  }
  return expr;
}

}  // namespace

Expr join_digits(const Expr& expr) {
  if (expr.multiples().size() < 2) return expr;
  std::vector<const AtomRef*> digits;
  collect_divisions(expr, digits);
  Expr joined = digits.size() < 2 ? expr : attempt([&] { return join_any(expr, digits); }).value_or(expr);
  auto is_fixed_remainder = [](const AtomRef* atom) { return (*atom)->kind == Atom::kRemainder && (*atom)->is_fixed; };
  if (std::ranges::none_of(digits, is_fixed_remainder)) return joined;
  return attempt([&] { return round_to_multiple(joined); }).value_or(joined);
}

}  // namespace fulmen
