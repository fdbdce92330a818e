#include "symbolic/expr.h"

#include "base/error.h"

namespace fulmen {

int64_t Expr::value() const { return constant_; }
Range Expr::range() const { return {constant_, constant_}; }
size_t Expr::hash() const { return static_cast<size_t>(constant_); }
Expr operator+(const Expr& a, const Expr& b) { return a.constant_ + b.constant_; }
Expr operator-(const Expr& a, const Expr& b) { return a.constant_ - b.constant_; }
Expr operator*(const Expr& a, const Expr& b) { return a.constant_ * b.constant_; }
Expr floor_mod(const Expr& a, const Expr& b) { return (a.constant_ % b.constant_ + b.constant_) % b.constant_; }
Expr floor_div(const Expr& a, const Expr& b) { return (a - floor_mod(a, b)).constant_ / b.constant_; }
bool operator==(const Expr& a, const Expr& b) { return a.constant_ == b.constant_; }
bool operator<(const Expr& a, const Expr& b) { return a.constant_ < b.constant_; }
void append(std::string& text, const Expr& expr) { append(text, expr.value()); }

}  // namespace fulmen
