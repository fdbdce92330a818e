#include "ops/aten/numbers.h"

#include <bit>
#include <cmath>
#include <limits>

#include "symbolic/assumptions.h"

namespace fulmen::ops {
namespace {

// The exponent and the leading digits of a double, without its sign. It grows with the absolute value.
Expr magnitude_word(const Expr& bits) { return floor_mod(floor_div(bits, int64_t{1} << 32), int64_t{1} << 31); }
Expr magnitude_word_of(double value) { return magnitude_word(std::bit_cast<int64_t>(value)); }

bool is_run_time_integer(const Arg& number) { return number.is<Expr>() && number.is_symbolic(); }

}  // namespace

bool equals(const Arg& number, double value) {
  if (is_run_time_integer(number)) {
    return value == std::trunc(value) && decide_equal(number.as<Expr>(), static_cast<int64_t>(value));
  }
  if (number.is<SymbolicFloat>()) {
    Expr word = magnitude_word(number.as<SymbolicFloat>().bits);
    if (current_value(word) != magnitude_word_of(value)) return decide_equal(word, magnitude_word_of(value));
  }
  return number.number() == value;
}

bool is_positive(const Arg& number) {
  if (number.is<Expr>()) return number.as<Expr>() > 0;
  if (number.is<SymbolicFloat>() && current_value(number.as<SymbolicFloat>().bits) > 0 &&
      is_within(number, std::numeric_limits<double>::infinity())) {
    return number.as<SymbolicFloat>().bits > 0;
  }
  return number.number() > 0;
}

bool is_within(const Arg& number, double bound) {
  if (is_run_time_integer(number)) {
    if (bound > 0x1p63) return true;
    auto limit = static_cast<int64_t>(std::ceil(std::min(bound, 0x1p60)));
    if (-limit < number.as<Expr>() && number.as<Expr>() < limit) return true;
  } else if (number.is<SymbolicFloat>()) {
    if (magnitude_word(number.as<SymbolicFloat>().bits) < magnitude_word_of(bound)) return true;
  }
  return std::abs(number.number()) < bound;
}

Arg arithmetic(const Term& like, const OpInfo& prim, const Arg& left, const Arg& right) {
  auto is_constant = [](const Arg& operand) { return operand.is_number() && !operand.is_symbolic(); };
  if (is_constant(left) && is_constant(right)) {
    if (&prim == &prims::kSub) return left.number() - right.number();
    return &prim == &prims::kMul ? left.number() * right.number() : left.number() / right.number();
  }
  auto precise = [&](const Arg& operand) {
    return like.of(operand.is_tensor() ? convert(like.b, operand.tensor(), DType::kF64)
                                       : full(like.b, {}, operand, DType::kF64, like.value.device()));
  };
  return precise(left)(prim, precise(right)).to(like.value.dtype());
}

}  // namespace fulmen::ops
