#include "loops/guess.h"

#include <algorithm>

#include "symbolic/polynomial.h"

namespace fulmen::loops {
namespace {

constexpr int64_t kLeastSize = 2;

int64_t guess_at(const Expr& expr, std::string_view name, int64_t position);

int64_t guess_at(const Atom& atom, std::string_view name, int64_t position) {
  if (atom.symbol >= 0) return std::max(atom.example, atom.example < 0 ? atom.example : kLeastSize);
  if (atom.kind == Atom::kVariable) return atom.name == name ? position : 0;
  Expr left = guess_at(atom.left, name, position);
  if (atom.kind == Atom::kProduct) return (left * guess_at(atom.right, name, position)).value();
  Expr divisor = guess(atom.right);
  return (atom.kind == Atom::kQuotient ? floor_div(left, divisor) : floor_mod(left, divisor)).value();
}

int64_t guess_at(const Expr& expr, std::string_view name, int64_t position) {
  Expr total = expr.constant_part();
  for (const auto& [factor, atom] : expr.multiples()) total = total + Expr(guess_at(*atom, name, position)) * factor;
  return total.value();
}

}  // namespace

int64_t guess(const Expr& size) {
  return size.is_constant() ? size.constant_part() : std::max(guess_at(size, {}, 0), kLeastSize * content(size));
}

int64_t guess_step(const Expr& index, std::string_view name) {
  return (Expr(guess_at(index, name, 1)) - guess_at(index, name, 0)).value();
}

Dims guess_order(const TensorType& type) {
  Dims order = all_dims(type.rank());
  std::ranges::stable_sort(order, std::greater<>(), [&](int dim) { return guess(type.strides[dim]); });
  return order;
}

}  // namespace fulmen::loops
