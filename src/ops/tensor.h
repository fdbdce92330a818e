#pragma once

#include "ops/prims.h"

// Shorthands for writing decompositions and derivatives. They emit nothing where nothing would change.
namespace fulmen::ops {

Value convert(Builder& b, const Value& x, DType dtype);
Value copy(Builder& b, const Value& x, const Shape& strides);
Value with_strides(Builder& b, const Value& x, const Shape& strides);
Value full(Builder& b, const Shape& sizes, const Arg& number, DType dtype, Device device);
Value full_like(Builder& b, const Value& x, const Arg& number);

Value reshape(Builder& b, const Value& x, const Shape& sizes);  // Copies if it must.
Value permute(Builder& b, const Value& x, const Dims& dims);
Value transpose(Builder& b, const Value& x, int first, int second);
Value broadcast(Builder& b, const Value& x, const Shape& sizes);
Value slice(Builder& b, const Value& x, int dim, const Expr& start, const Expr& length, const Expr& step = 1);
Value unsqueeze(Builder& b, const Value& x, const Dims& dims);  // Ascending positions in the result.
Value squeeze(Builder& b, const Value& x, const Dims& dims);

// With zeros `before` its elements along `dim`, and after them up to `size`.
Value pad(Builder& b, const Value& x, int dim, const Expr& before, const Expr& size);

// Each element's index along `dim`.
Value positions(Builder& b, const Shape& sizes, int dim, Device device);

// Half types are widened for the reduction and stay wide.
Value reduce(Builder& b, const OpInfo& reduction, const Value& x, const Dims& dims, bool keep_dims);

// Undoes a broadcast from `sizes`.
Value sum_to(Builder& b, const Value& x, const Shape& sizes);

// The shape that the tensors among `operands` broadcast to.
Shape broadcast_shape(const std::vector<Arg>& operands);

// An elementwise primitive, with its operands broadcast.
Value apply(Builder& b, const OpInfo& prim, std::vector<Arg> operands);

// A tensor together with its builder, so that formulas read as formulas. Operators broadcast and do not promote.
struct Term {
  Builder& b;
  Value value;

  operator const Value&() const { return value; }  // NOLINT(google-explicit-constructor)
  operator Arg() const { return value; }           // NOLINT(google-explicit-constructor)

  Term of(const Value& other) const { return {b, other}; }
  Term operator()(const OpInfo& prim) const { return of(apply(b, prim, {value})); }
  Term operator()(const OpInfo& prim, const Arg& other) const { return of(apply(b, prim, {value, other})); }
  Term to(DType dtype) const { return of(convert(b, value, dtype)); }
  Term wide() const { return to(math_type(value.dtype())); }
  Term sum(const Dims& dims) const { return of(reduce(b, prims::kSum, value, dims, true)); }
  Term mean(const Dims& dims) const;

  Term operator-() const { return (*this)(prims::kNeg); }
  Term operator~() const { return (*this)(prims::kBitwiseNot); }
  Term operator+(const Arg& other) const { return (*this)(prims::kAdd, other); }
  Term operator-(const Arg& other) const { return (*this)(prims::kSub, other); }
  Term operator*(const Arg& other) const { return (*this)(prims::kMul, other); }
  Term operator/(const Arg& other) const { return (*this)(prims::kDiv, other); }
  Term operator&(const Arg& other) const { return (*this)(prims::kBitwiseAnd, other); }
  Term operator|(const Arg& other) const { return (*this)(prims::kBitwiseOr, other); }
  Term operator<(const Arg& other) const { return (*this)(prims::kLt, other); }
  Term operator<=(const Arg& other) const { return (*this)(prims::kLe, other); }
  Term operator>(const Arg& other) const { return (*this)(prims::kGt, other); }
  Term operator>=(const Arg& other) const { return (*this)(prims::kGe, other); }
  Term eq(const Arg& other) const { return (*this)(prims::kEq, other); }
  Term ne(const Arg& other) const { return (*this)(prims::kNe, other); }
  Term is_nan() const { return ne(value); }
};

inline Term operator-(double number, const Term& x) { return x.of(apply(x.b, prims::kSub, {number, x})); }
inline Term operator/(double number, const Term& x) { return x.of(apply(x.b, prims::kDiv, {number, x})); }
inline Term where(const Term& condition, const Arg& a, const Arg& b) {
  return condition.of(apply(condition.b, prims::kWhere, {condition, a, b}));
}

inline bool is_by_columns(const Value& matrix) { return matrix.strides()[0] == 1 && matrix.strides()[1] != 1; }

Dims inverse_permutation(const Dims& dims);

// How many of 0, `step`, 2 * `step`, ... are below `span`. The step is positive.
inline Expr steps_within(const Expr& span, const Expr& step) { return floor_div(span - 1, step) + 1; }

// The product of the sizes of some dimensions.
Expr extent(const Value& x, const Dims& dims);

}  // namespace fulmen::ops
