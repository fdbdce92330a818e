#include "symbolic/expr.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "symbolic/assumptions.h"
#include "symbolic/atom.h"
#include "symbolic/limits.h"

namespace fulmen {

struct Expr::Sum {
  std::vector<Multiple> multiples;  // In the order of `compare`, with distinct atoms and no zero factor.
  Range range{0, 0};
  size_t hash = 0;
};

namespace {

int64_t saturate(Wide value) { return static_cast<int64_t>(std::clamp<Wide>(value, -kUnbounded, kUnbounded)); }

Range add(Range a, Range b) {
  bool open_below = a.low == -kUnbounded || b.low == -kUnbounded;
  bool open_above = a.high == kUnbounded || b.high == kUnbounded;
  return {open_below ? -kUnbounded : saturate(Wide{a.low} + b.low),
          open_above ? kUnbounded : saturate(Wide{a.high} + b.high)};
}

Range multiply(Range a, Range b) {
  auto [low, high] =
      std::minmax({Wide{a.low} * b.low, Wide{a.low} * b.high, Wide{a.high} * b.low, Wide{a.high} * b.high});
  return {saturate(low), saturate(high)};
}

size_t mix(size_t seed, size_t value) {
  size_t mixed = (seed ^ value) * 0x9E3779B97F4A7C15ULL;
  return (mixed ^ (mixed >> 29)) + seed;
}

std::strong_ordering compare(const Atom& a, const Atom& b);

std::strong_ordering compare(const Expr& a, const Expr& b) {
  if (a.constant_part() != b.constant_part()) return a.constant_part() <=> b.constant_part();
  std::span<const Multiple> first = a.multiples();
  std::span<const Multiple> second = b.multiples();
  return std::lexicographical_compare_three_way(
      first.begin(), first.end(), second.begin(), second.end(), [](const Multiple& x, const Multiple& y) {
        return x.factor != y.factor ? x.factor <=> y.factor : compare(*x.atom, *y.atom);
      });
}

// A total order that depends on structure alone, so that equal programs print alike.
std::strong_ordering compare(const Atom& a, const Atom& b) {
  if (&a == &b) return std::strong_ordering::equal;
  if (a.hash != b.hash) return a.hash <=> b.hash;
  if (a.kind != b.kind) return a.kind <=> b.kind;
  if (a.kind == Atom::kVariable) {
    auto order = std::tie(a.name, a.range.low, a.range.high) <=> std::tie(b.name, b.range.low, b.range.high);
    return std::is_neq(order) ? order : compare(a.limit, b.limit);
  }
  std::strong_ordering left = compare(a.left, b.left);
  return std::is_neq(left) ? left : compare(a.right, b.right);
}

bool is_identical(const Expr& a, const Expr& b) { return a.hash() == b.hash() && std::is_eq(compare(a, b)); }

Expr scale(const Expr& expr, int64_t factor) {
  if (factor == 1) return expr;
  if (factor == 0) return 0;
  std::vector<Multiple> multiples(expr.multiples().begin(), expr.multiples().end());
  for (Multiple& multiple : multiples) multiple.factor = checked_multiply(multiple.factor, factor);
  return Expr::sum(checked_multiply(expr.constant_part(), factor), std::move(multiples));
}

AtomRef new_atom(Atom::Kind kind, const Expr& left, const Expr& right, Range range) {
  Atom atom{kind, {}, left, right, range, mix(mix(kind, left.hash()), right.hash())};
  atom.is_fixed = is_fixed(left) && is_fixed(right);
  atom.has_symbols = has_symbols(left) || has_symbols(right);
  atom.length += length_of(left) + length_of(right);
  return std::make_shared<const Atom>(std::move(atom));
}

AtomRef multiply(const AtomRef& a, const AtomRef& b) {
  std::vector<AtomRef> all = factors(a);
  std::ranges::copy(factors(b), std::back_inserter(all));
  std::ranges::sort(all, [](const AtomRef& x, const AtomRef& y) { return std::is_gt(compare(*x, *y)); });
  AtomRef product = all[0];
  for (size_t i = 1; i < all.size(); ++i) {
    product = new_atom(Atom::kProduct, to_expr(all[i]), to_expr(product), multiply(all[i]->range, product->range));
  }
  return product;
}

std::string operand_text(const Expr& expr) {
  const Atom* atom = as_atom(expr);
  bool is_plain = expr.is_constant() ? expr.value() >= 0 : atom != nullptr && atom->kind == Atom::kVariable;
  return is_plain ? cat(expr) : cat("(", expr, ")");
}

std::string atom_text(const Atom& atom) {
  if (atom.kind == Atom::kVariable) return atom.name;
  const char* symbol = atom.kind == Atom::kQuotient ? " // " : atom.kind == Atom::kRemainder ? " % " : " * ";
  return operand_text(atom.left) + symbol + operand_text(atom.right);
}

}  // namespace

Expr make_atom(Atom::Kind kind, const Expr& left, const Expr& right, Range range) {
  return range.low == range.high ? Expr(range.low) : to_expr(new_atom(kind, left, right, range));
}

Expr to_expr(const AtomRef& atom) { return Expr::sum(0, {{1, atom}}); }

const Atom* as_atom(const Expr& expr) {
  std::span<const Multiple> multiples = expr.multiples();
  return expr.constant_part() == 0 && multiples.size() == 1 && multiples[0].factor == 1 ? multiples[0].atom.get()
                                                                                        : nullptr;
}

bool same_atom(const Atom& a, const Atom& b) { return std::is_eq(compare(a, b)); }

bool is_fixed(const Expr& expr) {
  return std::ranges::all_of(expr.multiples(), [](const Multiple& multiple) { return multiple.atom->is_fixed; });
}

bool has_symbols(const Expr& expr) {
  return std::ranges::any_of(expr.multiples(), [](const Multiple& multiple) { return multiple.atom->has_symbols; });
}

std::vector<AtomRef> factors(const AtomRef& atom) {
  if (atom->kind != Atom::kProduct) return {atom};
  std::vector<AtomRef> all = factors(atom->right.multiples()[0].atom);
  all.push_back(atom->left.multiples()[0].atom);
  return all;
}

Expr Expr::variable(std::string name, Range range) {
  FULMEN_CHECK(range.low <= range.high, "the range of ", name, " is empty");
  if (range.low == range.high && range.low != kUnbounded && range.low != -kUnbounded) return range.low;
  size_t hash = 0;
  for (char letter : name) hash = mix(hash, static_cast<size_t>(letter));
  range = {saturate(range.low), saturate(range.high)};
  return to_expr(std::make_shared<const Atom>(Atom{Atom::kVariable, std::move(name), 0, 0, range, hash}));
}

Expr Expr::symbol(int index, Range range, int64_t example) {
  Expr plain = variable(cat("s", index), range);
  if (plain.is_constant()) return plain;
  Atom atom = *as_atom(plain);
  atom.symbol = index;
  atom.example = example;
  atom.is_fixed = atom.has_symbols = true;
  return to_expr(std::make_shared<const Atom>(std::move(atom)));
}

Expr Expr::sum(int64_t constant, std::vector<Multiple> multiples) {
  std::sort(multiples.begin(), multiples.end(),
            [](const Multiple& a, const Multiple& b) { return std::is_lt(compare(*a.atom, *b.atom)); });
  for (size_t i = 1; i < multiples.size(); ++i) {
    if (!same_atom(*multiples[i - 1].atom, *multiples[i].atom)) continue;
    multiples[i].factor = checked_add(multiples[i].factor, multiples[i - 1].factor);
    multiples[i - 1].factor = 0;
  }
  std::erase_if(multiples, [](const Multiple& multiple) { return multiple.factor == 0; });
  Expr result = constant;
  if (multiples.empty()) return result;
  Sum sum{std::move(multiples)};
  size_t length = 0;
  for (const auto& [factor, atom] : sum.multiples) {
    if (factor == INT64_MIN) refuse_overflow();  // So that any factor can be negated.
    refuse_if_too_long(length += atom->length);
    sum.range = add(sum.range, multiply(atom->range, {factor, factor}));
    sum.hash = mix(mix(sum.hash, atom->hash), static_cast<size_t>(factor));
  }
  result.terms_ = std::make_shared<const Sum>(std::move(sum));
  return result;
}

int64_t Expr::value() const {
  if (is_constant()) return constant_;
  FULMEN_CHECK(Assumptions::current() != nullptr, *this, " is not a constant");
  return Assumptions::current()->pin(*this);
}

Range Expr::range() const {
  return is_constant() ? Range{constant_, constant_} : add(terms_->range, {constant_, constant_});
}

size_t Expr::hash() const {
  return is_constant() ? static_cast<size_t>(constant_) : mix(terms_->hash, static_cast<size_t>(constant_));
}

std::span<const Multiple> Expr::multiples() const {
  if (is_constant()) return {};
  return terms_->multiples;
}

Expr operator+(const Expr& a, const Expr& b) {
  int64_t constant = checked_add(a.constant_, b.constant_);
  if (a.is_constant() || b.is_constant()) {
    Expr result = a.is_constant() ? b : a;
    result.constant_ = constant;
    return result;
  }
  std::vector<Multiple> multiples;
  multiples.reserve(a.terms_->multiples.size() + b.terms_->multiples.size());
  multiples.insert(multiples.end(), a.terms_->multiples.begin(), a.terms_->multiples.end());
  multiples.insert(multiples.end(), b.terms_->multiples.begin(), b.terms_->multiples.end());
  return join_digits(Expr::sum(constant, std::move(multiples)));
}

// The constants are kept apart, since the least int64 can be subtracted but not negated.
Expr operator-(const Expr& a, const Expr& b) {
  Expr first = a;
  Expr second = b;
  first.constant_ = checked_subtract(a.constant_, std::exchange(second.constant_, 0));
  return first + second * -1;
}

Expr operator*(const Expr& a, const Expr& b) {
  if (a.is_constant()) return b.is_constant() ? checked_multiply(a.constant_, b.constant_) : scale(b, a.constant_);
  if (b.is_constant()) return scale(a, b.constant_);
  refuse_if_too_long(length_of(a) * b.multiples().size() + length_of(b) * a.multiples().size());
  std::vector<Multiple> multiples;
  for (const Multiple& y : b.multiples()) multiples.push_back({checked_multiply(y.factor, a.constant_), y.atom});
  for (const Multiple& x : a.multiples()) {
    multiples.push_back({checked_multiply(x.factor, b.constant_), x.atom});
    for (const Multiple& y : b.multiples()) {
      multiples.push_back({checked_multiply(x.factor, y.factor), multiply(x.atom, y.atom)});
    }
  }
  return join_digits(Expr::sum(checked_multiply(a.constant_, b.constant_), std::move(multiples)));
}

bool operator==(const Expr& a, const Expr& b) {
  if (a.terms_ == b.terms_) return a.constant_ == b.constant_;
  if (is_identical(a, b)) return true;
  const Assumptions* assumptions = Assumptions::current();
  return assumptions != nullptr && assumptions->eliminated_count() > 0 &&
         is_identical(assumptions->simplified(a), assumptions->simplified(b));
}

Expr substitute(const Expr& expr, const std::function<Expr(const Expr&)>& replace) {
  Expr result = expr.constant_part();
  for (const auto& [factor, atom] : expr.multiples()) {
    if (atom->kind == Atom::kVariable) {
      result = result + replace(to_expr(atom)) * factor;
      continue;
    }
    Expr left = substitute(atom->left, replace);
    Expr right = substitute(atom->right, replace);
    Expr part = atom->kind == Atom::kQuotient    ? floor_div(left, right)
                : atom->kind == Atom::kRemainder ? floor_mod(left, right)
                                                 : left * right;
    result = result + part * factor;
  }
  return result;
}

Expr substitute(const Expr& expr, const Expr& variable, const Expr& replacement) {
  return substitute(expr, [&](const Expr& found) { return found == variable ? replacement : found; });
}

bool uses(const Expr& expr, std::string_view name) {
  return std::ranges::any_of(expr.multiples(), [&](const Multiple& multiple) {
    const Atom& atom = *multiple.atom;
    return atom.kind == Atom::kVariable ? atom.name == name : uses(atom.left, name) || uses(atom.right, name);
  });
}

void append(std::string& text, const Expr& expr) {
  if (expr.is_constant()) return append(text, expr.value());
  std::vector<Multiple> multiples(expr.multiples().begin(), expr.multiples().end());
  std::ranges::stable_sort(multiples, std::greater<>(), &Multiple::factor);
  bool first = true;
  for (const auto& [factor, atom] : multiples) {
    int64_t shown = first ? factor : std::abs(factor);
    text += cat(first ? "" : factor < 0 ? " - " : " + ", atom_text(*atom), shown == 1 ? "" : cat(" * ", shown));
    first = false;
  }
  if (int64_t constant = expr.constant_part())
    text += constant < 0 ? " - " + cat(constant).substr(1) : cat(" + ", constant);
}

}  // namespace fulmen
