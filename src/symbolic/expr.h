#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace fulmen {

struct Range {
  int64_t low, high;  // Both included.
};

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

  // The sum of a constant and of multiples in any order.
  static Expr sum(int64_t constant, std::vector<Multiple> multiples);

  bool is_constant() const { return terms_ == nullptr; }
  int64_t value() const;  // Of a constant.
  Range range() const;
  size_t hash() const;

  int64_t constant_part() const { return constant_; }
  std::span<const Multiple> multiples() const;

  friend Expr operator+(const Expr& a, const Expr& b);
  friend Expr operator-(const Expr& a, const Expr& b);
  friend Expr operator*(const Expr& a, const Expr& b);
  friend Expr floor_div(const Expr& a, const Expr& b);
  friend Expr floor_mod(const Expr& a, const Expr& b);

  // Whether the two are the same expression.
  friend bool operator==(const Expr& a, const Expr& b);

  // Decided from the ranges. A comparison that they leave open is an internal error.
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

// Replaces each variable, given as an expression, and simplifies again.
Expr substitute(const Expr& expr, const std::function<Expr(const Expr&)>& replace);
Expr substitute(const Expr& expr, const Expr& variable, const Expr& replacement);

// Whether the variable of this name occurs.
bool uses(const Expr& expr, std::string_view name);

// Prints as Python.
void append(std::string& text, const Expr& expr);

}  // namespace fulmen
