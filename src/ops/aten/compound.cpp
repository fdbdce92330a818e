// Ops that are a short formula over other known ops.
#include <numbers>

#include "ops/aten/pointwise.h"
#include "symbolic/assumptions.h"

namespace fulmen::ops {
namespace {

using namespace prims;

// Membership is tested by comparing with each of at most this many.
constexpr int64_t kMaxTestedMembers = 16;

Pointwise floating_pair(Builder& b, const Args& args) {
  Pointwise p(b, {args[0], args[1]});
  require(is_floating(p.dtype()));
  return p;
}

// Scaled by the longer side, so that nothing overflows.
Value hypot(Builder& b, const Args& args) {
  Pointwise p = floating_pair(b, args);
  Term first = p.wide(0)(kAbs);
  Term second = p.wide(1)(kAbs);
  Term longer = first(kMaximum, second);
  Term ratio = first(kMinimum, second) / longer;
  Term length = where(longer.eq(0), 0, longer * (ratio * ratio + 1)(kSqrt));
  return p.finish(where(first.eq(kInfinity), kInfinity, where(second.eq(kInfinity), kInfinity, length)));
}

Value logaddexp2(Builder& b, const Args& args) {
  Pointwise p = floating_pair(b, args);
  Term first = p.wide(0);
  Term second = p.wide(1);
  Term excess = (-(first - second)(kAbs))(kExp2)(kLog1p)*std::numbers::log2e;
  return p.finish(where(first(kAbs).eq(kInfinity) & first.eq(second), first, first(kMaximum, second) + excess));
}

Value entropy(Builder& b, const Args& args) {
  Pointwise p(b, {args[0]}, floating_result_type(b, {args[0]}));
  Term x = p.wide(0);
  return p.finish(where(x < 0, -kInfinity, where(x.eq(0), 0, -x * x(kLog))));
}

// A shift by a number of bits, as arithmetic with that power of two.
Rule shift(Term (*formula)(const Term& x, int64_t power)) {
  return [formula](Builder& b, const Args& args) {
    Pointwise p(b, {args[0], args[1]}, args[0].tensor().dtype());
    require(category(p.dtype()) == 1 && args[1].is<Expr>());
    int64_t bits = args[1].integer();
    require(bits >= 0 && bits < 8 * item_size(p.dtype()) - 1);
    return p.finish(formula(p[0], int64_t{1} << bits));
  };
}

Value is_member(Builder& b, const Args& args) {
  Term x{b, args[0].tensor()};
  const Value& members = args[1].tensor();
  Expr count = members.numel();
  require(x.value.dtype() == members.dtype() && x.value.device() == members.device());
  require(members.dtype() != DType::kBool && count.is_constant() && count > 0 && count <= kMaxTestedMembers);
  Value line = reshape(b, members, {count});
  Value found;
  for (int64_t i = 0; i < count; ++i) {
    Term matches = x.eq(reshape(b, slice(b, line, 0, i, 1), {}));
    found = found ? matches | found : matches;
  }
  Term result = args.keyword("invert") == Arg(true) ? ~x.of(found) : x.of(found);
  return with_strides(b, result, contiguous_strides(x.value.sizes()));
}

Values extrema(Builder& b, const Args& args) {
  Args reduction = {args[0], args.keyword("dim"), args.keyword("keepdim")};
  return {b.emit_one(aten("amin"), reduction), b.emit_one(aten("amax"), reduction)};
}

// (direction, magnitude, dim). The second result, the norm of each slice along `dim`, has no gradient.
Values weight_norm(Builder& b, const Args& args) {
  const Value& v = args[0].tensor();
  const Value& magnitude = args[1].tensor();
  int dim = dimension(args.get(2, 0), v.rank());
  require(is_floating(v.dtype()) && v.dtype() == magnitude.dtype() && v.device() == magnitude.device());
  require(v.rank() > 1 && (dim == 0 || args[2] == Arg(v.rank() - 1)) && is_contiguous(v.type()));
  require(v.device().is_cuda() || v.dtype() != DType::kF16);
  Dims others = all_dims(v.rank());
  others.erase(others.begin() + dim);
  Term direction = Term{b, v}.wide();
  Term norm = (direction * direction).sum(others)(kSqrt);
  require(decide_equal(norm.value.sizes(), magnitude.sizes()) && is_contiguous(magnitude.type()));
  Term weight = direction * (norm.of(magnitude).wide() / norm);
  return {with_strides(b, weight.to(v.dtype()), contiguous_strides(v.sizes())), b.emit_one(kDetach, {norm})};
}

}  // namespace

void define_compounds(Registry& r) {
  r.computed("hypot", hypot, by_pytorch_formula);
  r.computed("logaddexp2", logaddexp2, by_pytorch_formula);
  r.computed("special_entr", entropy, by_pytorch_formula);
  r.computed("bitwise_left_shift.Tensor_Scalar __lshift__.Scalar",
             shift([](const Term& x, int64_t power) { return x * power; }));
  r.computed("bitwise_right_shift.Tensor_Scalar __rshift__.Scalar",
             shift([](const Term& x, int64_t power) { return (x - (x & (power - 1))) / power; }));
  r.computed("isin.Tensor_Tensor", is_member);
  r.computed_many("aminmax", extrema, by_pytorch_formula);
  r.computed_many("_weight_norm_interface", weight_norm);
}

}  // namespace fulmen::ops
