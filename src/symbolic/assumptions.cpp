#include "symbolic/assumptions.h"

#include <algorithm>

#include "base/error.h"
#include "symbolic/atom.h"
#include "symbolic/bounds.h"
#include "symbolic/limits.h"
#include "symbolic/polynomial.h"

namespace fulmen {
namespace {

constexpr int64_t kSizeWellAboveOne = 4;

// Below this, the difference of two constants neither wraps nor leaves what ranges can hold.
constexpr int64_t kHuge = kUnbounded / 2;

// Solving an equation may take this many steps for each of its symbols.
constexpr size_t kStepsForEachSymbol = 8;

// Writing a symbol as a multiple of something larger than itself makes factors that no value vouches for.
constexpr int64_t kLargestUnvouchedFactor = 1 << 12;

thread_local Assumptions* current_assumptions = nullptr;

bool has_huge_constant(const Expr& expr) { return expr.constant_part() >= kHuge || expr.constant_part() <= -kHuge; }

// `b - a`, if ranges can reason about it.
std::optional<Expr> gap_between(const Expr& a, const Expr& b) {
  if (has_huge_constant(a) || has_huge_constant(b)) return std::nullopt;
  return attempt([&] { return b - a; });
}

// Measuring each variable from its least value lets ranges see that `a * b - b` is not negative.
Range tight_range(const Expr& expr, int64_t least_size = -kUnbounded) {
  Range plain = expr.range();
  if (expr.is_constant()) return plain;
  auto from_least = [&](const Expr& variable) {
    Range range = variable.range();
    if (range.low < 0) return variable;
    int64_t low = std::min(range.high, std::max(range.low, least_size));
    int64_t high = range.high == kUnbounded ? kUnbounded : range.high - low;
    return Expr::variable(as_atom(variable)->name + "'", {0, high}) + low;
  };
  Range shifted = attempt([&] { return substitute(expr, from_least); }).value_or(expr).range();
  return {std::max(plain.low, shifted.low), std::min(plain.high, shifted.high)};
}

// An expression as `sign * varying + offset`.
struct Normal {
  explicit Normal(const Expr& expr)
      : sign(expr.multiples()[0].factor < 0 ? -1 : 1), offset(expr.constant_part()), varying((expr - offset) * sign) {}
  int64_t sign, offset;
  Expr varying;

  int64_t root() const { return checked_multiply(offset, -sign); }
};

Expr without_common_factor(const Expr& expr) {
  int64_t factor = content(expr);
  return factor > 1 ? floor_div(expr, factor) : expr;
}

// Zero exactly when `expr` is: `a * b - a * c` gives `b - c` if `a` is positive.
Expr without_positive_factors(Expr expr) {
  for (const Expr& symbol : symbols_in(expr)) {
    while (symbol.range().low > 0 && !expr.is_constant() && floor_mod(expr, symbol) == 0) {
      expr = floor_div(expr, symbol);
    }
  }
  return without_common_factor(expr);
}

// Of `a * b - a * c`, which is zero in this call, `b - c` if that is zero too.
Expr vanishing_factor(Expr zero, const Numbers& numbers) {
  for (const Expr& symbol : symbols_in(zero)) {
    std::optional<Expr> rest = polynomial_quotient(zero, symbol);
    if (rest && try_evaluate(*rest, numbers) == 0) zero = *rest;
  }
  return without_positive_factors(zero);
}

const Atom* find_division(const Expr& expr) {
  for (const Multiple& multiple : expr.multiples()) {
    const Atom& atom = *multiple.atom;
    if (const Atom* inner = find_division(atom.left)) return inner;
    if (const Atom* inner = find_division(atom.right)) return inner;
    if (atom.kind == Atom::kQuotient || atom.kind == Atom::kRemainder) return &atom;
  }
  return nullptr;
}

// If `zero` says that `(a * symbol + b) // d` is some constant: the values of the symbol for which it is.
std::optional<Range> range_with_quotient(const Expr& zero, const Numbers& numbers) {
  const Atom& atom = *zero.multiples()[0].atom;
  if (zero.multiples().size() != 1 || atom.kind != Atom::kQuotient || !atom.right.is_constant()) return std::nullopt;
  const auto& [factor, symbol] = atom.left.multiples()[0];
  if (atom.left.multiples().size() != 1 || factor < 0 || symbol->symbol < 0) return std::nullopt;
  int64_t value = numbers[symbol->symbol];
  int64_t divisor = atom.right.constant_part();
  if (std::abs(value) >= kHuge || divisor >= kHuge) return std::nullopt;
  int64_t remainder = remainder_of(evaluate(atom.left, numbers), divisor);
  return Range{std::max(symbol->range.low, value - remainder / factor),
               std::min(symbol->range.high, value + (divisor - 1 - remainder) / factor)};
}

// Whether it has taken the place of a symbol with a wider range, so that equalities may rest on its own.
bool is_narrowed(const Expr& symbol, const std::unordered_map<int, Expr>& replacements) {
  return symbol.range().high < kUnbounded && std::ranges::any_of(replacements, [&](const auto& entry) {
           return entry.first < symbol_index(symbol) && uses(entry.second, as_atom(symbol)->name);
         });
}

}  // namespace

bool Condition::check(Numbers& numbers) const {
  std::optional<int64_t> value = try_evaluate(expr, numbers);
  if (!value) return false;
  if (kind != kDefinition)
    return kind == kNoOverflow || (kind == kNotNegative ? *value >= 0 : (*value == 0) == (kind == kZero));
  numbers.resize(std::max<size_t>(numbers.size(), symbol + 1));
  numbers[symbol] = *value;
  return true;
}

void append(std::string& text, const Condition& condition) {
  if (condition.kind == Condition::kDefinition) return append(text, cat("s", condition.symbol, " = ", condition.expr));
  if (condition.kind == Condition::kNoOverflow) return append(text, cat("abs(", condition.expr, ") < 2**63"));
  Expr left = 0;
  for (const auto& [factor, atom] : condition.expr.multiples())
    left = left + to_expr(atom) * std::max<int64_t>(factor, 0);
  bool is_flipped = left.is_constant();
  if (is_flipped) left = condition.expr.constant_part() - condition.expr;
  Expr right = is_flipped ? left + condition.expr : left - condition.expr;
  const char* at_least = is_flipped ? " <= " : " >= ";
  text += cat(left,
              condition.kind == Condition::kZero      ? " == "
              : condition.kind == Condition::kNonZero ? " != "
                                                      : at_least,
              right);
}

Assumptions::Scope::Scope(Assumptions* assumptions) : outer_(std::exchange(current_assumptions, assumptions)) {}
Assumptions::Scope::~Scope() { current_assumptions = outer_; }
Assumptions* Assumptions::current() { return current_assumptions; }

Expr Assumptions::new_symbol(int64_t value, Range range) {
  numbers_.push_back(value);
  return Expr::symbol(static_cast<int>(numbers_.size()) - 1, range, value);
}

Expr Assumptions::simplified(const Expr& expr) const {
  auto is_replaced = [&](const Expr& symbol) { return replacements_.contains(symbol_index(symbol)); };
  if (expr.is_constant() || replacements_.empty() || std::ranges::none_of(symbols_in(expr), is_replaced)) return expr;
  return substitute(expr, [&](const Expr& variable) {
    auto found = replacements_.find(symbol_index(variable));
    return found == replacements_.end() ? variable : found->second;
  });
}

std::vector<int> Assumptions::pinned_symbols() const {
  std::vector<int> pinned;
  for (const auto& [symbol, replacement] : replacements_) {
    if (replacement.is_constant()) pinned.push_back(symbol);
  }
  return pinned;
}

Range Assumptions::range_of(const Expr& expr) const {
  Range range = tight_range(expr);
  if (expr.is_constant()) return range;
  Normal normal(expr);
  auto found = known_.find(normal.varying);
  if (found == known_.end()) return range;
  Range learned = (Expr::variable("x", found->second.range) * normal.sign + normal.offset).range();
  return {std::max(range.low, learned.low), std::min(range.high, learned.high)};
}

std::optional<bool> Assumptions::known_less(const Expr& a, const Expr& b) const {
  Expr left = simplified(a);
  Expr right = simplified(b);
  if (left.is_constant() && right.is_constant()) return left.constant_part() < right.constant_part();
  std::optional<Expr> gap = gap_between(left, right);
  if (!gap) return std::nullopt;
  Range range = range_of(without_common_factor(*gap));
  return range.low > 0 || range.high <= 0 ? std::optional(range.low > 0) : std::nullopt;
}

std::optional<bool> Assumptions::known_equal(const Expr& a, const Expr& b) const {
  Expr left = simplified(a);
  Expr right = simplified(b);
  if (left.is_constant() && right.is_constant()) return left.constant_part() == right.constant_part();
  std::optional<Expr> difference = gap_between(left, right);
  if (!difference) return std::nullopt;
  Expr gap = without_positive_factors(*difference);
  if (gap.is_constant()) return gap.constant_part() == 0;
  Range range = range_of(gap);
  if (range.low > 0 || range.high < 0) return false;
  Normal normal(gap);
  if (without_common_factor(normal.varying) != normal.varying) return false;  // As `2 * a == 5`.
  auto found = known_.find(normal.varying);
  return found != known_.end() && found->second.excluded.contains(normal.root()) ? std::optional(false) : std::nullopt;
}

bool Assumptions::decide_less(const Expr& a, const Expr& b) {
  if (std::optional<bool> answer = known_less(a, b)) return *answer;
  Expr left = simplified(a);
  Expr right = simplified(b);
  FULMEN_CHECK(has_only_symbols(left) && has_only_symbols(right), "cannot decide whether ", a, " < ", b);
  if (right.is_constant() && has_huge_constant(right) && !has_huge_constant(left)) {
    if (right.constant_part() > 0 ? decide_less(left, kHuge - 1) : decide_less(1 - kHuge, left)) return right > 0;
  } else if (left.is_constant() && has_huge_constant(left) && !has_huge_constant(right)) {
    if (left.constant_part() > 0 ? decide_less(right, kHuge - 1) : decide_less(1 - kHuge, right)) return left < 0;
  }
  std::optional<Expr> difference = gap_between(left, right);
  if (!difference || !try_evaluate(*difference, numbers_)) return pin_symbols(left) < pin_symbols(right);
  Expr gap = without_common_factor(*difference);
  bool is_less = evaluate(gap, numbers_) > 0;
  assume_not_negative(is_less ? gap - 1 : 0 - gap);
  return is_less;
}

bool Assumptions::decide_equal(const Expr& a, const Expr& b) {
  if (std::optional<bool> answer = known_equal(a, b)) return *answer;
  Expr left = simplified(a);
  Expr right = simplified(b);
  FULMEN_CHECK(has_only_symbols(left) && has_only_symbols(right), "cannot decide whether ", a, " == ", b);
  std::optional<Expr> difference = gap_between(left, right);
  if (!difference || !try_evaluate(*difference, numbers_)) {
    bool differ = evaluate(left, numbers_) != evaluate(right, numbers_);
    return differ ? !decide_less(left, right) && !decide_less(right, left) : pin_symbols(left) == pin_symbols(right);
  }
  if (evaluate(*difference, numbers_) == 0) {
    assume_zero(*difference);
    return true;
  }
  Expr gap = without_positive_factors(*difference);
  add(Condition::kNonZero, gap);
  Normal normal(gap);
  Known& facts = known(normal.varying);
  facts.excluded.insert(normal.root());
  if (facts.range.low == normal.root()) ++facts.range.low;
  return false;
}

int64_t Assumptions::pin(const Expr& expr) {
  FULMEN_CHECK(has_only_symbols(expr), expr, " is not a constant");
  int64_t value = evaluate(expr, numbers_);
  decide_equal(expr, value);
  return value;
}

int64_t Assumptions::pin_symbols(const Expr& expr) {
  for (const Expr& original : symbols_in(expr)) {
    for (const Expr& symbol : symbols_in(simplified(original))) eliminate(symbol, evaluate(symbol, numbers_));
  }
  return evaluate(expr, numbers_);
}

void Assumptions::rule_out_overflow(const Expr& expr) {
  if (magnitude(expr) >= kUnbounded && bounded_.insert(expr).second) add(Condition::kNoOverflow, expr);
}

Assumptions::Known& Assumptions::known(const Expr& varying) {
  return known_.try_emplace(varying, Known{tight_range(varying)}).first->second;
}

void Assumptions::add(Condition::Kind kind, const Expr& expr, int symbol) {
  conditions_.push_back({kind, expr, symbol, current_line ? current_line() : SourceLine()});
}

void Assumptions::assume_not_negative(const Expr& expr) {
  add(Condition::kNotNegative, expr);
  Normal normal(expr);
  Range& range = known(normal.varying).range;
  (normal.sign > 0 ? range.low : range.high) = normal.root();
}

// Symbols are eliminated until the equation holds by its form, at worst by pinning them all.
void Assumptions::assume_zero(const Expr& expr) {
  size_t steps = kStepsForEachSymbol * symbols_in(expr).size();
  for (std::optional<Expr> rest = expr; !rest || !rest->is_constant();
       rest = attempt([&] { return simplified(expr); })) {
    if (!rest || steps-- == 0) return void(pin_symbols(expr));
    Expr zero = vanishing_factor(*rest, numbers_);
    if (solve(zero) || tie_equal_symbols(zero) || take_out_division(zero)) continue;
    Expr symbol = symbols_in(zero.is_constant() ? *rest : zero).back();
    eliminate(symbol, evaluate(symbol, numbers_));
  }
}

bool Assumptions::solve(const Expr& zero) {
  std::vector<Expr> symbols = symbols_in(zero);
  std::stable_partition(symbols.begin(), symbols.end(),
                        [&](const Expr& symbol) { return is_narrowed(symbol, replacements_); });
  for (auto symbol = symbols.rbegin(); symbol != symbols.rend(); ++symbol) {
    for (const auto& [factor, atom] : zero.multiples()) {
      if (std::abs(factor) != 1 || !same_atom(*atom, *as_atom(*symbol))) continue;
      Expr solution = *symbol - zero * factor;
      if (uses(solution, atom->name)) continue;
      eliminate(*symbol, solution);
      return true;
    }
  }
  return false;
}

// `s0 * s1 == s2 * s3` usually holds because the sizes are equal in pairs. This ties a pair that then cancels.
bool Assumptions::tie_equal_symbols(const Expr& zero) {
  std::vector<Expr> symbols = symbols_in(zero);
  for (size_t later = 1; later < symbols.size(); ++later) {
    for (size_t earlier = 0; earlier < later; ++earlier) {
      if (evaluate(symbols[earlier], numbers_) != evaluate(symbols[later], numbers_)) continue;
      Expr rest = vanishing_factor(substitute(zero, symbols[later], symbols[earlier]), numbers_);
      if (symbols_in(rest).size() + 1 >= symbols.size()) continue;
      eliminate(symbols[later], symbols[earlier]);
      return true;
    }
  }
  return false;
}

// Rewrites a symbol under a division by `d` as `d * q + r`, for the remainder that it has in this call.
bool Assumptions::take_out_division(const Expr& expr) {
  const Atom* division = find_division(expr);
  if (division == nullptr) return false;
  // A symbol of a narrower range makes the quotient constant, and leaves the remainder free.
  if (std::optional<Range> range = range_with_quotient(expr, numbers_); range && range->low < range->high) {
    Expr symbol = symbols_in(expr)[0];
    decide_less(symbol, range->low);
    decide_less(range->high, symbol);
    Expr narrower = new_symbol(evaluate(symbol, numbers_), *range);
    add(Condition::kDefinition, symbol, symbol_index(narrower));
    eliminate(symbol, narrower);
    return true;
  }
  if (!division->right.is_constant()) {
    Expr dividend = division->left;
    Expr divisor = division->right;
    bool is_whole = symbol_index(dividend) >= 0 && divisor.multiples().size() == 1 && divisor.constant_part() == 0 &&
                    find_division(divisor) == nullptr && !uses(divisor, as_atom(dividend)->name) &&
                    try_evaluate(floor_mod(dividend, divisor), numbers_) == 0;
    if (!is_whole) {
      pin(divisor);
      return true;
    }
    Expr definition = floor_div(dividend, divisor);
    Range range = definition.range();
    if (dividend.range().low > 0) range.low = 1;
    Expr quotient = new_symbol(evaluate(definition, numbers_), range);
    add(Condition::kDefinition, definition, static_cast<int>(numbers_.size()) - 1);
    eliminate(dividend, quotient * divisor);
    return true;
  }
  int64_t divisor = division->right.constant_part();
  std::vector<Expr> symbols = symbols_in(division->left);
  auto is_multiple = [&](const Expr& symbol) { return evaluate(symbol, numbers_) % divisor == 0; };
  auto found = std::ranges::find_if(symbols, is_multiple);
  const Expr& symbol = found == symbols.end() ? symbols.back() : *found;
  int64_t room = kLargestUnvouchedFactor;
  for (const auto& [index, replacement] : replacements_) {
    for (const auto& [factor, atom] : replacement.multiples()) {
      if (same_atom(*atom, *as_atom(symbol))) room = std::min(room, kLargestUnvouchedFactor / std::abs(factor));
    }
  }
  if (evaluate(symbol, numbers_) / divisor == 0 && divisor > room) return false;
  int64_t remainder = evaluate(floor_mod(symbol, divisor), numbers_);
  Expr definition = floor_div(symbol, divisor);
  Range range = floor_div(symbol + (divisor - 1 - remainder), divisor).range();
  Expr quotient = new_symbol(evaluate(definition, numbers_), range);
  add(Condition::kDefinition, definition, static_cast<int>(numbers_.size()) - 1);
  eliminate(symbol, quotient * divisor + remainder);
  return true;
}

void Assumptions::eliminate(const Expr& symbol, const Expr& replacement) {
  bool leaves_range = replacement.range().low < symbol.range().low || replacement.range().high > symbol.range().high;
  if (leaves_range && !replacement.is_constant() && is_narrowed(symbol, replacements_))
    return eliminate(symbol, evaluate(symbol, numbers_));
  // The least int64, which is the bits of -0.0, cannot be negated.
  add(Condition::kZero, replacement.constant_part() == INT64_MIN ? replacement - symbol : symbol - replacement);
  known(symbol);
  replacements_[symbol_index(symbol)] = replacement;
  for (auto& [index, expr] : replacements_) expr = simplified(expr);
  // What was known of the symbol, its range included, now holds for its replacement.
  for (const auto& [varying, facts] : std::exchange(known_, {})) {
    std::optional<Expr> now = attempt([&, &varying = varying] { return simplified(varying); });
    if (!now || now->is_constant() || has_huge_constant(*now)) continue;
    Normal normal(*now);
    Range range = ((Expr::variable("x", facts.range) - normal.offset) * normal.sign).range();
    Known& merged = known(normal.varying);
    merged.range = {std::max(merged.range.low, range.low), std::min(merged.range.high, range.high)};
    for (int64_t value : facts.excluded)
      merged.excluded.insert(checked_multiply(checked_subtract(value, normal.offset), normal.sign));
  }
}

bool decide_equal(const Expr& a, const Expr& b) {
  if (a == b) return true;
  if (a.is_constant() && b.is_constant()) return false;
  if (current_assumptions != nullptr) return current_assumptions->decide_equal(a, b);
  FULMEN_CHECK(known_less(a, b) || known_less(b, a), "cannot decide whether ", a, " == ", b);
  return false;
}

bool decide_equal(std::span<const Expr> a, std::span<const Expr> b) {
  if (a.size() != b.size()) return false;
  // One pair that differs settles it, with no need to tie the other pairs together.
  for (size_t i = 0; current_assumptions != nullptr && i < a.size(); ++i) {
    if (current_value(a[i]) != current_value(b[i])) return decide_equal(a[i], b[i]);
  }
  return std::ranges::equal(a, b, [](const Expr& x, const Expr& y) { return decide_equal(x, y); });
}

bool known_less(const Expr& a, const Expr& b) {
  if (a.is_constant() && b.is_constant()) return a.constant_part() < b.constant_part();
  if (current_assumptions != nullptr) return current_assumptions->known_less(a, b).value_or(false);
  return tight_range(b - a).low > 0;
}

bool operator<(const Expr& a, const Expr& b) {
  if (a.is_constant() && b.is_constant()) return a.constant_part() < b.constant_part();
  if (current_assumptions != nullptr) return current_assumptions->decide_less(a, b);
  Range gap = tight_range(b - a);
  FULMEN_CHECK(gap.low > 0 || gap.high <= 0, "cannot decide whether ", a, " < ", b);
  return gap.low > 0;
}

int64_t current_value(const Expr& expr) {
  if (expr.is_constant()) return expr.constant_part();
  return current_assumptions != nullptr ? evaluate(expr, current_assumptions->numbers()) : expr.estimate();
}

Expr simplified(const Expr& expr) {
  return current_assumptions != nullptr ? current_assumptions->simplified(expr) : expr;
}

std::optional<bool> known_stride_less(const Expr& a, const Expr& b) {
  if (a.is_constant() && b.is_constant()) return a.constant_part() < b.constant_part();
  Expr first = simplified(a);
  Expr second = simplified(b);
  if (first == 0 || second == 0) return second != 0;
  // The ratio of two strides is a product of sizes, whatever its range looks like.
  if (std::optional<Expr> ratio = polynomial_quotient(second, first)) return *ratio != 1;
  if (polynomial_quotient(first, second)) return false;
  Range gap = tight_range(second - first, kSizeWellAboveOne);
  if (gap.low > 0 || gap.high <= 0) return gap.low > 0;
  return current_assumptions != nullptr ? current_assumptions->known_less(first, second) : std::nullopt;
}

bool stride_less(const Expr& a, const Expr& b) {
  std::optional<bool> known = known_stride_less(a, b);
  return known ? *known : a < b;
}

}  // namespace fulmen
