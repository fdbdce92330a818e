#pragma once

#include <optional>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "base/source_line.h"
#include "symbolic/expr.h"

namespace fulmen {

// One thing that a call's numbers must satisfy, or the definition of a symbol from earlier ones.
struct Condition {
  enum Kind : uint8_t { kZero, kNonZero, kNotNegative, kNoOverflow, kDefinition };
  Kind kind;
  Expr expr;
  int symbol = -1;  // Of a definition.
  SourceLine line;

  // A definition stores its symbol, and always holds.
  bool check(Numbers& numbers) const;
};

// Prints as Python: `s0 <= 512`.
void append(std::string& text, const Condition& condition);

// What has been taken for granted about the symbols of one call. A question that their ranges leave open gets the
// answer that holds for this call, and becomes a condition for later calls.
class Assumptions {
 public:
  // Makes them the ones that this thread's comparisons use.
  class Scope {
   public:
    explicit Scope(Assumptions* assumptions);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    Assumptions* outer_;
  };
  static Assumptions* current();

  Expr new_symbol(int64_t value, Range range);
  const Numbers& numbers() const { return numbers_; }

  // For going on in another call that meets the conditions so far.
  void set_numbers(Numbers numbers) { numbers_ = std::move(numbers); }

  bool decide_less(const Expr& a, const Expr& b);
  bool decide_equal(const Expr& a, const Expr& b);  // If so, `a == b` from then on.
  int64_t pin(const Expr& expr);
  void rule_out_overflow(const Expr& expr);

  // The answer, if it needs no new condition.
  std::optional<bool> known_less(const Expr& a, const Expr& b) const;
  std::optional<bool> known_equal(const Expr& a, const Expr& b) const;

  // Without the symbols that turned out to equal something else.
  Expr simplified(const Expr& expr) const;
  bool is_pinned(int symbol) const { return replacements_.contains(symbol) && replacements_.at(symbol).is_constant(); }
  std::vector<int> pinned_symbols() const;
  size_t eliminated_count() const { return replacements_.size(); }

  // Those added since the last take, in order.
  std::vector<Condition> take_conditions() { return std::exchange(conditions_, {}); }

  std::function<SourceLine()> current_line;

 private:
  struct Known {
    Range range;
    std::unordered_set<int64_t> excluded;
  };

  Range range_of(const Expr& expr) const;
  Known& known(const Expr& varying);
  void add(Condition::Kind kind, const Expr& expr, int symbol = -1);
  void assume_not_negative(const Expr& expr);
  void assume_zero(const Expr& expr);
  bool solve(const Expr& zero);
  bool tie_equal_symbols(const Expr& zero);
  bool take_out_division(const Expr& expr);
  int64_t pin_symbols(const Expr& expr);
  void eliminate(const Expr& symbol, const Expr& replacement);

  Numbers numbers_;
  std::vector<Condition> conditions_;
  std::unordered_map<int, Expr> replacements_;
  std::unordered_map<Expr, Known> known_;  // By expressions with no constant part and a positive first factor.
  std::unordered_set<Expr> bounded_;
};

// Whether two sizes are equal in this call. Unlike `==`, it may add a condition.
bool decide_equal(const Expr& a, const Expr& b);
bool decide_equal(std::span<const Expr> a, std::span<const Expr> b);

// These never add a condition, and say no if they cannot tell.
bool known_less(const Expr& a, const Expr& b);
inline bool known_at_most(const Expr& a, const Expr& b) { return known_less(a, b + 1); }

// For choosing which question to decide. What it says may not hold in the next call.
int64_t current_value(const Expr& expr);

// Without the symbols that this thread's assumptions have eliminated.
Expr simplified(const Expr& expr);

// `a < b` for strides. It is asked for sizes well above 1, since the strides of smaller dimensions do not matter.
bool stride_less(const Expr& a, const Expr& b);
std::optional<bool> known_stride_less(const Expr& a, const Expr& b);

}  // namespace fulmen
