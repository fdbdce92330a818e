#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace fulmen {

struct Range {
  int64_t low, high;  // Both included.
};

// Ranges stop here, which stands for no bound at all.
inline constexpr int64_t kUnbounded = int64_t{1} << 62;

// The value of each symbol in one call.
using Numbers = std::vector<int64_t>;

struct Atom;

struct Multiple {
  int64_t factor;
  std::shared_ptr<const Atom> atom;
};

// An integer expression, always simplified: a constant plus multiples of atoms. It serves for tensor sizes
// and for the index arithmetic of kernels. A constant allocates nothing.
class Expr {
 public:
  struct Sum;

  Expr(int64_t value = 0) : constant_(value) {}  // NOLINT(google-explicit-constructor)

  // Variables with the same name and range are the same variable.
  static Expr variable(std::string name, Range range);

  // A variable that is fixed for one call, such as a size. It prints as `s<index>`.
  static Expr symbol(int index, Range range, int64_t example);

  // The sum of a constant and of multiples in any order.
  static Expr sum(int64_t constant, std::vector<Multiple> multiples);

  bool is_constant() const { return terms_ == nullptr; }
  int64_t value() const;     // Pins its symbols, so that other values need another compilation.
  int64_t estimate() const;  // Its value in the call that was traced: good for costs, never for correctness.
  Range range() const;
  size_t hash() const;

  int64_t constant_part() const { return constant_; }
  std::span<const Multiple> multiples() const;

  friend Expr operator+(const Expr& a, const Expr& b);
  friend Expr operator-(const Expr& a, const Expr& b);
  friend Expr operator*(const Expr& a, const Expr& b);
  friend Expr floor_div(const Expr& a, const Expr& b);
  friend Expr floor_mod(const Expr& a, const Expr& b);

  // Whether the two are the same expression. Others may be equal in some calls: see `decide_equal`.
  friend bool operator==(const Expr& a, const Expr& b);

  // Decided from the ranges, or else by the thread's `Assumptions`. With none, that is an internal error.
  friend bool operator<(const Expr& a, const Expr& b);
  friend bool operator>(const Expr& a, const Expr& b) { return b < a; }
  friend bool operator<=(const Expr& a, const Expr& b) { return !(b < a); }
  friend bool operator>=(const Expr& a, const Expr& b) { return !(a < b); }

 private:
  int64_t constant_;
  std::shared_ptr<const Sum> terms_;
};

Expr floor_div(const Expr& a, const Expr& b);
Expr floor_mod(const Expr& a, const Expr& b);

bool operator<(const Expr& a, const Expr& b);

// No result means an overflow, for which `evaluate` throws, or a division by zero, for which it gives 0.
std::optional<int64_t> try_evaluate(const Expr& expr, std::span<const int64_t> numbers);
int64_t evaluate(const Expr& expr, std::span<const int64_t> numbers);

int symbol_index(const Expr& expr);              // -1 for anything but a symbol.
std::vector<Expr> symbols_in(const Expr& expr);  // By index.
bool has_only_symbols(const Expr& expr);         // And no other variables.

// Replaces each variable, given as an expression, and simplifies again.
Expr substitute(const Expr& expr, const std::function<Expr(const Expr&)>& replace);
Expr substitute(const Expr& expr, const Expr& variable, const Expr& replacement);

// Whether the variable of this name occurs.
bool uses(const Expr& expr, std::string_view name);

// Prints as Python.
void append(std::string& text, const Expr& expr);

}  // namespace fulmen

template <>
struct std::hash<fulmen::Expr> {
  size_t operator()(const fulmen::Expr& expr) const { return expr.hash(); }
};
