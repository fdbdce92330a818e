#include "symbolic/bounds.h"

#include <algorithm>

#include "symbolic/assumptions.h"
#include "symbolic/limits.h"
#include "symbolic/polynomial.h"

namespace fulmen {
namespace {

std::optional<Expr> extreme(const Expr& expr, bool is_highest);

std::optional<Expr> extreme(const Atom& atom, bool is_highest) {
  if (is_highest && atom.limit != 0) return atom.limit - 1;
  bool has_fixed_divisor = atom.kind != Atom::kProduct && is_fixed(atom.right);
  if (is_highest && atom.kind == Atom::kRemainder && has_fixed_divisor) return atom.right - 1;
  if (is_highest && atom.kind == Atom::kQuotient && has_fixed_divisor) {
    if (std::optional<Expr> top = extreme(atom.left, true)) {
      std::optional<Expr> count = polynomial_quotient(*top + 1, atom.right);
      return count ? *count - 1 : floor_div(*top, atom.right);
    }
  }
  int64_t bound = is_highest ? atom.range.high : atom.range.low;
  return std::abs(bound) < kUnbounded ? std::optional<Expr>(bound) : std::nullopt;
}

// A bound that is made of symbols.
std::optional<Expr> extreme(const Expr& expr, bool is_highest) {
  Expr total = 0;
  for (const auto& [coefficient, atoms] : collect_indices(expr)) {
    std::optional<Expr> bound = 1;
    if (!atoms.is_constant()) {
      Range signs = coefficient.range();
      if (signs.low < 0 && signs.high > 0) return std::nullopt;
      bound = extreme(*as_atom(atoms), is_highest == (signs.low >= 0));
    }
    if (!bound) return std::nullopt;
    total = total + coefficient * *bound;
  }
  return total;
}

int64_t saturate(Wide value) { return static_cast<int64_t>(std::min<Wide>(value < 0 ? -value : value, kUnbounded)); }

// Bounds the absolute value of expressions, and remembers the largest bound.
struct Measurer {
  int64_t measure(const Expr& expr) {
    int64_t total = saturate(expr.constant_part());
    for (const auto& [factor, atom] : expr.multiples()) {
      total = saturate(Wide{total} + saturate(Wide{factor} * measure(*atom)));
    }
    largest = std::max(largest, total);
    return total;
  }

  int64_t measure(const Atom& atom) {
    int64_t by_range = std::max(saturate(atom.range.low), saturate(atom.range.high));
    if (atom.kind == Atom::kVariable) {
      if (!numbers || !atom.has_symbols) return by_range;
      // At least 1, so that its factor counts too.
      return std::max<int64_t>(atom.symbol >= 0 ? saturate((*numbers)[atom.symbol]) : size_of(atom.limit), 1);
    }
    int64_t left = measure(atom.left);
    int64_t right = measure(atom.right);
    if (atom.kind == Atom::kProduct) return saturate(Wide{left} * right);
    if (atom.kind == Atom::kQuotient) {
      int64_t divisor = numbers && is_fixed(atom.right) && largest < kUnbounded ? size_of(atom.right) : 1;
      return std::min(by_range, left == kUnbounded ? left : left / std::max<int64_t>(divisor, 1) + 1);
    }
    // The remainder of a negative number is its distance from the next lower multiple.
    if (atom.left.range().low < 0) largest = std::max(largest, saturate(Wide{left} + right));
    return std::min(by_range, right);
  }

  int64_t size_of(const Expr& size) const { return std::clamp<int64_t>(evaluate(size, *numbers), 0, kUnbounded); }

  std::optional<std::span<const int64_t>> numbers;
  int64_t largest = 0;
};

}  // namespace

Expr index_variable(std::string name, const Expr& limit) {
  if (limit.is_constant()) return Expr::variable(std::move(name), {0, limit.constant_part() - 1});
  Atom atom = *as_atom(Expr::variable(std::move(name), {0, kUnbounded}));
  atom.limit = limit;
  atom.has_symbols = true;
  return to_expr(std::make_shared<const Atom>(std::move(atom)));
}

bool is_never_negative(const Expr& expr) {
  Range range = expr.range();
  if (range.low >= 0 || range.high < 0) return range.low >= 0;
  if (!has_symbols(expr)) return false;
  std::optional<Expr> lowest = attempt([&] { return extreme(expr, false); });
  if (!lowest || lowest->estimate() < 0) return false;
  Assumptions::Scope none(nullptr);
  return lowest->range().low >= 0 || known_at_most(0, *lowest);
}

int64_t magnitude(const Expr& expr) {
  Measurer measurer;
  measurer.measure(expr);
  return measurer.largest;
}

int64_t magnitude(const Expr& expr, std::span<const int64_t> numbers) {
  Measurer measurer{numbers};
  measurer.measure(expr);
  return measurer.largest;
}

}  // namespace fulmen
