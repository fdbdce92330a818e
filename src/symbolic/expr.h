#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace fulmen {

struct Range {
  int64_t low, high;  // Both included.
};

// An integer expression, always simplified: a constant plus multiples of atoms. It serves for tensor sizes
// and for the index arithmetic of kernels. A constant allocates nothing.
class Expr {
 public:
  struct Sum;

  Expr(int64_t value = 0) : constant_(value) {}  // NOLINT(google-explicit-constructor)

  bool is_constant() const { return terms_ == nullptr; }
  int64_t value() const;  // Of a constant.
  Range range() const;
  size_t hash() const;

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

// Prints as Python.
void append(std::string& text, const Expr& expr);

}  // namespace fulmen
