// The values of expressions in one call.
#include <algorithm>

#include "base/error.h"
#include "symbolic/atom.h"
#include "symbolic/limits.h"

namespace fulmen {
namespace {

enum class Outcome : uint8_t { kExact, kOverflow, kDivisionByZero };

template <class Integer, class Lookup>
Outcome compute(const Expr& expr, const Lookup& lookup, Integer& total) {
  total = expr.constant_part();
  for (const auto& [factor, atom] : expr.multiples()) {
    Integer value = 0;
    Integer right = 0;
    if (atom->kind == Atom::kVariable) {
      value = lookup(*atom);
    } else if (Outcome first = compute(atom->left, lookup, value); first != Outcome::kExact) {
      return first;
    } else if (Outcome second = compute(atom->right, lookup, right); second != Outcome::kExact) {
      return second;
    } else if (right == 0 && atom->kind != Atom::kProduct) {
      return Outcome::kDivisionByZero;
    } else if (atom->kind == Atom::kProduct || (atom->kind == Atom::kQuotient && right == -1)) {
      if (__builtin_mul_overflow(value, right, &value)) return Outcome::kOverflow;
    } else {
      value = atom->kind == Atom::kQuotient ? quotient_of(value, right) : right == -1 ? 0 : remainder_of(value, right);
    }
    if (__builtin_mul_overflow(value, Integer{factor}, &value) || __builtin_add_overflow(total, value, &total))
      return Outcome::kOverflow;
  }
  return Outcome::kExact;
}

// Simplifying reorders and multiplies out, so a value that fits may have parts that do not.
template <class Lookup>
Outcome compute_exactly(const Expr& expr, const Lookup& lookup, int64_t& value) {
  Outcome outcome = compute(expr, lookup, value);
  if (outcome != Outcome::kOverflow) return outcome;
  Wide wide = 0;
  outcome = compute(expr, lookup, wide);
  value = static_cast<int64_t>(wide);
  return outcome == Outcome::kExact && value != wide ? Outcome::kOverflow : outcome;
}

Outcome compute_at(const Expr& expr, std::span<const int64_t> numbers, int64_t& value) {
  auto lookup = [&](const Atom& variable) {
    FULMEN_CHECK(static_cast<size_t>(variable.symbol) < numbers.size(), variable.name, " has no value");
    return numbers[variable.symbol];
  };
  return compute_exactly(expr, lookup, value);
}

void collect_variables(const Expr& expr, std::vector<Expr>& found) {
  for (const Multiple& multiple : expr.multiples()) {
    const AtomRef& atom = multiple.atom;
    collect_variables(atom->left, found);
    collect_variables(atom->right, found);
    auto is_this = [&](const Expr& other) { return same_atom(*as_atom(other), *atom); };
    if (atom->kind == Atom::kVariable && std::ranges::none_of(found, is_this)) found.push_back(to_expr(atom));
  }
}

}  // namespace

std::optional<int64_t> try_evaluate(const Expr& expr, std::span<const int64_t> numbers) {
  int64_t value = 0;
  return compute_at(expr, numbers, value) == Outcome::kExact ? std::optional(value) : std::nullopt;
}

int64_t evaluate(const Expr& expr, std::span<const int64_t> numbers) {
  int64_t value = 0;
  Outcome outcome = compute_at(expr, numbers, value);
  if (outcome == Outcome::kOverflow) refuse_overflow();
  return outcome == Outcome::kExact ? value : 0;
}

int64_t Expr::estimate() const {
  auto lookup = [](const Atom& variable) { return variable.example; };
  int64_t value = 0;
  return compute_exactly(*this, lookup, value) == Outcome::kExact ? value : 0;
}

int symbol_index(const Expr& expr) {
  const Atom* atom = as_atom(expr);
  return atom == nullptr ? -1 : atom->symbol;
}

std::vector<Expr> symbols_in(const Expr& expr) {
  std::vector<Expr> found;
  collect_variables(expr, found);
  std::erase_if(found, [](const Expr& variable) { return symbol_index(variable) < 0; });
  std::ranges::sort(found, {}, symbol_index);
  return found;
}

bool has_only_symbols(const Expr& expr) {
  std::vector<Expr> found;
  collect_variables(expr, found);
  return std::ranges::all_of(found, [](const Expr& variable) { return symbol_index(variable) >= 0; });
}

}  // namespace fulmen
