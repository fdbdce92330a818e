// The rarer elementwise ops, which are differentiated by PyTorch's formulas, and the ops that such formulas call.
#include <numbers>

#include "ops/aten/numbers.h"
#include "ops/aten/pointwise.h"

namespace fulmen::ops {
namespace {

using namespace prims;

enum Layout : uint8_t { kElementwise, kLikeFirst };

// A function of `arity` floating-point operands, in the math type.
void define(Registry& r, std::string_view overloads, size_t arity, Term (*formula)(const Pointwise&, const Args&),
            Layout layout = kElementwise) {
  auto rule = [arity, formula, layout](Builder& b, const Args& args) {
    std::vector<Arg> operands;
    for (size_t i = 0; i < arity; ++i) operands.push_back(args[i]);
    Pointwise p(b, operands);
    require(is_floating(p.dtype()));
    if (layout == kLikeFirst) p.lay_out_like(0);
    return p.finish(formula(p, args));
  };
  r.computed(overloads, rule, by_pytorch_formula);
}

Term logit(const Pointwise& p, const Args& args) {
  Term x = p.wide(0);
  Arg margin = args.get(1, -1.0);
  if (!is_positive(margin) && margin.number() < 0) return (x / (1 - x))(kLog);
  Arg ceiling = arithmetic(x, kSub, 1, margin);
  Term clamped = where(x < margin, margin, where(x > ceiling, ceiling, x));
  return (clamped / (1 - clamped))(kLog);
}

Term times_log(const Pointwise& p, const OpInfo& log) {
  return where(p.rounded(0).eq(0) & ~p.rounded(1).is_nan(), 0, p.rounded(0) * p.rounded(1)(log));
}

Term logaddexp(const Pointwise& p, const Args& /*args*/) {
  Term a = p.wide(0);
  Term b = p.wide(1);
  return where(a(kAbs).eq(kInfinity) & a.eq(b), a, a(kMaximum, b) + (-(a - b)(kAbs))(kExp)(kLog1p));
}

Term ignoring_nan(const Pointwise& p, const OpInfo& choose) {
  return where(p[0].is_nan(), p[1], where(p[1].is_nan(), p[0], p[0](choose, p[1])));
}

Term nan_to_num(const Pointwise& p, const Args& args) {
  double largest = largest_finite(p.dtype());
  Term x = p.wide(0);
  Term bounded = where(x.eq(kInfinity), args.get(2, largest), where(x.eq(-kInfinity), args.get(3, -largest), x));
  return where(x.is_nan(), args.get(1, 0), bounded);
}

Term sinc(const Pointwise& p, const Args& /*args*/) {
  Term angle = p.wide(0) * std::numbers::pi;
  return where(angle.eq(0), 1, angle(kSin) / angle);
}

Term softshrink(const Pointwise& p, const Args& args) {
  Term x = p.wide(0);
  Arg margin = args.get(1, 0.5);
  require((is_positive(margin) || margin.number() == 0) && fits(margin, p.dtype()));
  if (p.device().is_cuda()) margin = rounded_option(x, margin, p.dtype());
  return where(x > margin, x - margin, where(x < arithmetic(x, kMul, margin, -1), x + margin, x * 0));
}

Term celu(const Pointwise& p, const Args& args) {
  Term x = p.wide(0);
  Arg alpha = args.get(1, 1.0);
  require(!equals(alpha, 0));
  return where(x > 0, x, (x / alpha)(kExpm1)*alpha);
}

}  // namespace

void define_special(Registry& r) {
  using P = const Pointwise&;
  using A = const Args&;
  define(r, "logit", 1, logit);
  define(r, "nan_to_num", 1, nan_to_num, kLikeFirst);
  define(r, "sinc", 1, sinc);
  define(r, "softshrink", 1, softshrink);
  define(r, "celu", 1, celu);
  define(r, "logaddexp", 2, logaddexp);
  define(r, "xlogy.Tensor xlogy.Scalar_Self xlogy.Scalar_Other", 2, [](P p, A) { return times_log(p, kLog); });
  define(r, "special_xlog1py", 2, [](P p, A) { return times_log(p, kLog1p); });
  define(r, "fmax", 2, [](P p, A) { return ignoring_nan(p, kMaximum); });
  define(r, "fmin", 2, [](P p, A) { return ignoring_nan(p, kMinimum); });
  define(
      r, "_prelu_kernel", 2,
      [](P p, A args) {
        require(args[0].tensor().dtype() == args[1].tensor().dtype());
        return where(p[0] > 0, p[0], p[0] * p[1]);
      },
      kLikeFirst);

  define(r, "sigmoid_backward", 2, [](P p, A) { return p.wide(0) * (1 - p.wide(1)) * p.wide(1); });
  define(r, "tanh_backward", 2, [](P p, A) { return p.wide(0) * (1 - p.wide(1) * p.wide(1)); });
  define(r, "native_dropout_backward", 2, [](P p, A args) { return p.wide(0) * p.wide(1) * args[2]; });
}

}  // namespace fulmen::ops
