#include <numbers>

#include "ops/aten/pointwise.h"

namespace fulmen::ops {
namespace {

using namespace prims;
using Formula = std::function<Term(const Term&)>;

Rule floating(const Formula& formula) {
  return [formula](Builder& b, const Args& args) {
    Pointwise p(b, {args[0]}, floating_result_type(b, {args[0]}));
    return p.finish(formula(p[0]));
  };
}

Rule numeric(const Formula& formula) {
  return [formula](Builder& b, const Args& args) {
    Pointwise p(b, {args[0]});
    require(p.dtype() != DType::kBool);
    return p.finish(formula(p[0]));
  };
}

Rule predicate(const Formula& formula) {
  return [formula](Builder& b, const Args& args) {
    Pointwise p(b, {args[0]});
    return p.finish(formula(p[0]), DType::kBool);
  };
}

Formula primitive(const OpInfo& prim) {
  return [&prim](const Term& x) { return x(prim); };
}

// Integers convert to finite floats, so one formula tests every dtype for infinity.
Term as_float(const Term& x) { return is_floating(x.value.dtype()) ? x : x.to(DType::kF32); }

Value bitwise_not(Builder& b, const Args& args) {
  Pointwise p(b, {args[0]});
  require(!is_floating(p.dtype()));
  return p.finish(~p[0]);
}

void reciprocal_derivative(Backward& d) {
  Term y = Term{d.builder, d.result()}.wide();
  d.give(d[0], [&] { return -y.of(d.grad()).wide() * (y * y); });
}

}  // namespace

void define_unary(Registry& r) {
  for (const OpInfo* prim :
       {&kExp, &kExp2, &kExpm1, &kLog,  &kLog2, &kLog10, &kLog1p, &kSqrt, &kRsqrt, &kErf,   &kErfc, &kSin,
        &kCos, &kTan,  &kAsin,  &kAcos, &kAtan, &kSinh,  &kCosh,  &kTanh, &kAsinh, &kAcosh, &kAtanh}) {
    r.computed(prim->name, floating(primitive(*prim)));
  }
  for (const OpInfo* prim : {&kFloor, &kCeil, &kTrunc, &kRound}) {
    r.computed(prim->name, numeric([prim](const Term& x) { return is_floating(x.value.dtype()) ? x(*prim) : x; }));
  }
  r.computed("neg", numeric(primitive(kNeg)));
  r.computed("abs", numeric(primitive(kAbs)));
  r.computed("sign sgn", numeric(primitive(kSign)));
  r.computed("frac", numeric([](const Term& x) {
               require(is_floating(x.value.dtype()));
               return x - x(kTrunc);
             }));
  r.computed("reciprocal", floating([](const Term& x) { return 1 / x; }), reciprocal_derivative);
  r.computed("deg2rad", floating([](const Term& x) { return x * (std::numbers::pi / 180); }));
  r.computed("rad2deg", floating([](const Term& x) { return x * (180 / std::numbers::pi); }));
  r.computed("bitwise_not", bitwise_not);
  r.computed("logical_not", predicate([](const Term& x) { return x.eq(0); }));
  r.computed("isnan", predicate([](const Term& x) { return x.is_nan(); }));
  r.computed("isinf", predicate([](const Term& x) { return as_float(x)(kAbs).eq(kInfinity); }));
  r.computed("isposinf", predicate([](const Term& x) { return as_float(x).eq(kInfinity); }));
  r.computed("isneginf", predicate([](const Term& x) { return as_float(x).eq(-kInfinity); }));
  r.computed("signbit", predicate([](const Term& x) { return x.of(apply(x.b, kCopysign, {1, as_float(x)})) < 0; }));
}

}  // namespace fulmen::ops
