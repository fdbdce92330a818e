// The values of expressions in one call.
#include <algorithm>

#include "base/error.h"
#include "symbolic/atom.h"

namespace fulmen {
namespace {

// Gives false on overflow, or if it would divide by zero.
template <class Lookup>
bool compute(const Expr& expr, const Lookup& lookup, int64_t& total) {
  total = expr.constant_part();
  for (const auto& [factor, atom] : expr.multiples()) {
    int64_t value = 0;
    int64_t right = 0;
    if (atom->kind == Atom::kVariable) {
      value = lookup(*atom);
    } else if (!compute(atom->left, lookup, value) || !compute(atom->right, lookup, right)) {
      return false;
    } else if (atom->kind == Atom::kProduct) {
      if (__builtin_mul_overflow(value, right, &value)) return false;
    } else if (right == 0) {
      return false;
    } else {
      value = (atom->kind == Atom::kQuotient ? floor_div(value, right) : floor_mod(value, right)).constant_part();
    }
    if (__builtin_mul_overflow(value, factor, &value) || __builtin_add_overflow(total, value, &total)) return false;
  }
  return true;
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
  auto lookup = [&](const Atom& variable) {
    FULMEN_CHECK(static_cast<size_t>(variable.symbol) < numbers.size(), variable.name, " has no value");
    return numbers[variable.symbol];
  };
  int64_t value = 0;
  return compute(expr, lookup, value) ? std::optional(value) : std::nullopt;
}

int64_t evaluate(const Expr& expr, std::span<const int64_t> numbers) { return try_evaluate(expr, numbers).value_or(0); }

int64_t Expr::estimate() const {
  auto lookup = [](const Atom& variable) { return variable.example; };
  int64_t value = 0;
  return compute(*this, lookup, value) ? value : 0;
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
