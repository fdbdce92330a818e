#include "ops/aten/numbers.h"
#include "ops/aten/pointwise.h"

namespace fulmen::ops {
namespace {

using namespace prims;

bool is_one(const Arg& factor) { return factor.is_none() || factor == Arg(1); }

// Whether eager's arithmetic on a half type takes a scalar operand at its full precision and range. On a GPU only a
// number counts as a scalar. On the CPU so does a tensor of one element.
bool keeps_scalar(const OpInfo& prim, size_t position, Device device) {
  if (device.is_cuda()) return position == 1 || &prim != &kDiv;
  return position == 1 && (&prim == &kMul || &prim == &kDiv);
}

// A tensor whose one element the CPU may read without converting it to the half type of the result.
bool is_unconverted_scalar(const Pointwise& p, const Arg& operand) {
  return is_half(p.dtype()) && !p.device().is_cuda() && operand.is_tensor() && operand.tensor().numel() == 1 &&
         operand.tensor().dtype() != p.dtype();
}

// kAdd, kSub, kMul or kDiv of the two operands.
Value combine(Builder& b, const Pointwise& p, const OpInfo& prim, const Arg& right) {
  if (is_unconverted_scalar(p, right) && keeps_scalar(prim, 1, p.device()))
    return p.finish(p.rounded(0)(prim, convert(b, right.tensor(), math_type(p.dtype()))));
  auto operand = [&](size_t i) {
    Arg raw = p.raw(i);
    bool is_rounded = !raw.is_tensor() && is_half(p.dtype()) && !keeps_scalar(prim, i, p.device());
    return is_rounded ? Arg(p.wide(i).to(p.dtype())) : raw;
  };
  return p.finish(apply(b, prim, {operand(0), operand(1)}));
}

Value scaled(Builder& b, const OpInfo& prim, const Args& args);

// The CPU's gradients of these do not follow from their bodies, since they may round a scalar that forward did not,
// or keep one that it rounded.
OpInfo scaling_by_scalar(const char* name, const OpInfo& prim) {
  return {.module = "ltorch",
          .name = name,
          .target = cat("aten::", name, ".Tensor"),
          .family = Family::kComposite,
          .decompose = [&prim](Builder& b, const Args& args) { return Values{scaled(b, prim, args)}; },
          .derivative = by_pytorch_formula};
}

Pointwise factors(Builder& b, const OpInfo& prim, const Args& args) {
  std::vector<Arg> operands = {args[0], args[1]};
  return {b, operands, &prim == &kDiv ? floating_result_type(b, operands) : result_type(b, operands)};
}

Value scaled(Builder& b, const OpInfo& prim, const Args& args) {
  return combine(b, factors(b, prim, args), prim, args[1]);
}

// kMul or kDiv.
Value scale(Builder& b, const OpInfo& prim, const Args& args) {
  static const OpInfo& multiply = *new OpInfo(scaling_by_scalar("mul", kMul));
  static const OpInfo& divide = *new OpInfo(scaling_by_scalar("div", kDiv));
  Pointwise p = factors(b, prim, args);
  bool has_scalar = is_unconverted_scalar(p, args[0]) || is_unconverted_scalar(p, args[1]) ||
                    (args[0].is_number() && is_half(p.dtype()) && !p.device().is_cuda());
  return has_scalar ? b.emit_one(&prim == &kMul ? multiply : divide, {args[0], args[1]}) : combine(b, p, prim, args[1]);
}

// left + alpha * right, or left - alpha * right.
Value add_scaled(Builder& b, const OpInfo& prim, const Arg& left, const Arg& right, const Arg& alpha) {
  Pointwise p(b, {left, right});
  auto is_bool = [](const Arg& x) { return x.is_tensor() ? x.tensor().dtype() == DType::kBool : x.is<bool>(); };
  require(&prim == &kAdd || (!is_bool(left) && !is_bool(right)));
  if (is_one(alpha)) return combine(b, p, prim, right);
  require(p.dtype() != DType::kBool && fits(alpha, p.dtype()));
  require(alpha.is<Expr>() || (alpha.is_float() && is_floating(p.dtype())));
  if (p.device().is_cuda()) return p.finish(p.wide(0)(prim, p.wide(1) * alpha));
  Term term = p.rounded(1);
  return p.finish(p.rounded(0)(prim, term * rounded_option(term, alpha, p.dtype())));
}

Arg alpha_of(const Args& args) { return args.get(2, args.keyword("alpha")); }

// Integer division by a tensor may have to raise, so PyTorch runs it.
void require_safe_divisor(const Pointwise& p) {
  require(p.dtype() != DType::kBool);
  require(is_floating(p.dtype()) || (p.raw(1).is<Expr>() && !equals(p.raw(1), 0) && !equals(p.raw(1), -1)));
}

// Whether a truncating remainder has the wrong sign for a flooring one.
Term needs_carry(const Term& rest, const Term& divisor) { return rest.ne(0) & (rest < 0).ne(divisor < 0); }

Value floor_divide(Builder& b, const Args& args) {
  Pointwise p(b, {args[0], args[1]});
  require(!is_floating(p.dtype()));
  require_safe_divisor(p);
  return p.finish(p[0] / p.raw(1) - needs_carry(p[0](kFmod, p.raw(1)), p[1]).to(p.dtype()));
}

Value divide(Builder& b, const Args& args) {
  const Arg& mode = args.keyword("rounding_mode");
  if (mode.is_none()) return scale(b, kDiv, args);
  if (mode == Arg("floor")) return floor_divide(b, args);
  Pointwise p(b, {args[0], args[1]});
  require(mode == Arg("trunc") && !is_floating(p.dtype()));
  require_safe_divisor(p);
  return p.finish(p[0] / p.raw(1));
}

Value truncated_remainder(Builder& b, const Args& args) {
  Pointwise p(b, {args[0], args[1]});
  require_safe_divisor(p);
  return p.finish(p[0](kFmod, is_floating(p.dtype()) ? Arg(p[1]) : p.raw(1)));
}

Value floored_remainder(Builder& b, const Args& args) {
  Pointwise p(b, {args[0], args[1]});
  Term rest{b, truncated_remainder(b, args)};
  return p.finish(where(needs_carry(rest, p[1]), rest + p[1], rest));
}

Value power(Builder& b, const Args& args) {
  Pointwise p(b, {args[0], args[1]}, Pointwise::kOptions);
  require(p.dtype() != DType::kBool);
  if (args[1].is_number()) {
    Term x = p.wide(0);
    // The general formula agrees with the whole powers, but not with the roots at -0.0 and at minus infinity.
    bool takes_shortcuts = !args[1].is_symbolic() || !is_floating(p.dtype());
    auto is_whole = [&](double exponent) { return takes_shortcuts && equals(args[1], exponent); };
    if (is_whole(1)) return p.finish(x);
    if (is_whole(2)) return p.finish(x * x);
    if (is_whole(3)) return p.finish(x * x * x);
    require(is_floating(p.dtype()));
    if (equals(args[1], 0.5)) return p.finish(x(kSqrt));
    if (equals(args[1], -0.5)) return p.finish(x(kRsqrt));
    if (is_whole(-1)) return p.finish(1 / x);
    if (is_whole(-2)) return p.finish(1 / (x * x));
  }
  require(is_floating(p.dtype()) || p.dtype() == DType::kI32 || p.dtype() == DType::kI64);
  Value result = p.finish(p[0](kPow, p[1]));
  return args[0].is_tensor() ? result : with_strides(b, result, contiguous_strides(result.sizes()));
}

void power_derivative(Backward& d) {
  Builder& b = d.builder;
  Pointwise p(b, {d[0], d[1]}, d.result().dtype());
  Term g = Term{b, d.grad()}.wide();
  d.give(d[0], [&]() -> Value {
    if (d[1].is_tensor()) return where(p.wide(1).eq(0), 0, g * (p.wide(1) * p.wide(0)(kPow, p.wide(1) - 1)));
    if (d[1].is_symbolic()) {
      Term lowered = g.of(arithmetic(g, kSub, d[1], 1).tensor());
      return where(p.wide(1).eq(0), 0, g * (p.wide(0)(kPow, lowered) * p.wide(1)));
    }
    double exponent = d[1].number();
    if (exponent == 0) return full_like(b, g, 0);
    return g * (g.of(power(b, {p.wide(0), exponent - 1})) * exponent);
  });
  d.give(d[1],
         [&] { return g * where(p.wide(0).eq(0) & (p.wide(1) >= 0), 0, g.of(d.result()).wide() * p.wide(0)(kLog)); });
}

Rule floating(const OpInfo& prim) {
  return [&prim](Builder& b, const Args& args) {
    Pointwise p(b, {args[0], args[1]}, floating_result_type(b, {args[0], args[1]}));
    return p.finish(p[0](prim, p[1]));
  };
}

Rule bitwise(const OpInfo& prim) {
  return [&prim](Builder& b, const Args& args) {
    Pointwise p(b, {args[0], args[1]});
    require(!is_floating(p.dtype()));
    return p.finish(p[0](prim, p[1]));
  };
}

Rule logical(const OpInfo& prim) {
  return [&prim](Builder& b, const Args& args) {
    Pointwise p(b, {args[0], args[1]});
    return p.finish(p[0].to(DType::kBool)(prim, p[1].to(DType::kBool)), DType::kBool);
  };
}

// The result has the dtype that the primitive gives.
Rule plain(const OpInfo& prim) {
  return [&prim](Builder& b, const Args& args) {
    Pointwise p(b, {args[0], args[1]});
    Value result = p[0](prim, p[1]);
    return p.finish(result, result.dtype());
  };
}

Value select_elements(Builder& b, const Args& args) {
  require(args[0].tensor().dtype() == DType::kBool);
  Pointwise p(b, {args[0], args[1], args[2]}, result_type(b, {args[1], args[2]}));
  return p.finish(where({b, args[0].tensor()}, p[1], p[2]));
}

Value masked_fill(Builder& b, const Args& args) {
  const Value& x = args[0].tensor();
  require(args[1].tensor().dtype() == DType::kBool);
  require(!args[2].is_tensor() || (args[2].tensor().rank() == 0 && args[2].tensor().dtype() == x.dtype()));
  Pointwise p(b, {x, args[1], args[2]}, x.dtype());
  Value result = where({b, args[1].tensor()}, p[2], x);
  return with_strides(b, result, contiguous_strides(result.sizes()));
}

Value clamp(Builder& b, const Arg& x, const Arg& low, const Arg& high) {
  require(!low.is_none() || !high.is_none());
  Pointwise p(b, {x, low.is_none() ? high : low, high.is_none() ? low : high}, Pointwise::kOptions);
  require(p.dtype() != DType::kBool);
  Term raised = low.is_none() ? p[0] : p[0](kMaximum, p[1]);
  return p.finish(high.is_none() ? raised : raised(kMinimum, p[2]));
}

bool clamp_has_gradient_at_bounds = true;

void clamp_derivative(Backward& d, const Arg& low, const Arg& high) {
  if (low.is_tensor() || high.is_tensor()) return by_pytorch_formula(d);
  Pointwise p(d.builder, {d[0], low.is_none() ? high : low, high.is_none() ? low : high}, d.result().dtype());
  d.give(d[0], [&] {
    auto above_low = [&] { return clamp_has_gradient_at_bounds ? p[0] >= p[1] : p[0] > p[1]; };
    auto below_high = [&] { return clamp_has_gradient_at_bounds ? p[0] <= p[2] : p[0] < p[2]; };
    Term inside = low.is_none() ? below_high() : above_low();
    return where(low.is_none() || high.is_none() ? inside : inside & below_high(), d.grad(), 0);
  });
}

Value lerp(Builder& b, const Args& args) {
  Pointwise p(b, {args[0], args[1], args[2]}, Pointwise::kOptions);
  for (const Value& x : args.tensors()) require(is_floating(x.dtype()) && x.dtype() == p.dtype());
  Term weight = p.wide(2);
  Term span = p.wide(1) - p.wide(0);
  return p.finish(where(weight(kAbs) < 0.5, p.wide(0) + weight * span, p.wide(1) - span * (1 - weight)));
}

Rule add_combined(const OpInfo& prim) {
  return [&prim](Builder& b, const Args& args) {
    Pointwise p(b, {args[0], args[1], args[2]});
    require(is_floating(args[1].tensor().dtype()));
    require(!is_unconverted_scalar(p, args[1]) && !is_unconverted_scalar(p, args[2]));
    const Arg& factor = args.keyword("value");
    require(factor.is_none() || fits(factor, p.dtype()));
    Term first = is_one(factor) ? p.wide(1) : p.wide(1) * factor;
    return p.finish(p.wide(0) + first(prim, p.wide(2)));
  };
}

}  // namespace

void set_clamp_gradient_at_bounds(bool passes) { clamp_has_gradient_at_bounds = passes; }

void define_binary(Registry& r) {
  auto overloads = [](const std::string& name) { return cat(name, ".Tensor ", name, ".Scalar"); };
  for (const OpInfo* prim : {&kAdd, &kSub}) {
    r.arithmetic(overloads(prim->name),
                 [prim](Builder& b, const Args& a) { return add_scaled(b, *prim, a[0], a[1], alpha_of(a)); });
  }
  r.arithmetic(overloads("rsub"),
               [](Builder& b, const Args& a) { return add_scaled(b, kSub, a[1], a[0], alpha_of(a)); });
  r.arithmetic(overloads("mul"), [](Builder& b, const Args& args) { return scale(b, kMul, args); });
  r.arithmetic("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode", divide);
  r.computed("floor_divide floor_divide.Scalar", floor_divide);
  r.computed(overloads("fmod"), truncated_remainder, by_pytorch_formula);
  r.computed(overloads("remainder"), floored_remainder, by_pytorch_formula);
  r.computed("pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar", power, power_derivative);
  r.computed("atan2", floating(kAtan2));
  r.computed(overloads("copysign"), floating(kCopysign));
  r.computed("maximum", plain(kMaximum));
  r.computed("minimum", plain(kMinimum));
  for (const OpInfo* prim : {&kEq, &kNe, &kLt, &kLe, &kGt, &kGe}) r.computed(overloads(prim->name), plain(*prim));
  for (const OpInfo* prim : {&kBitwiseAnd, &kBitwiseOr, &kBitwiseXor}) {
    r.computed(overloads(prim->name), bitwise(*prim));
    r.computed("logical" + prim->name.substr(prim->name.find('_')), logical(*prim));
  }
  r.computed("where.self", select_elements);
  r.computed(overloads("masked_fill"), masked_fill);
  r.computed(
      "clamp clamp.Tensor", [](Builder& b, const Args& a) { return clamp(b, a[0], a[1], a[2]); },
      [](Backward& d) { clamp_derivative(d, d[1], d[2]); });
  r.computed(
      "clamp_min clamp_min.Tensor", [](Builder& b, const Args& a) { return clamp(b, a[0], a[1], {}); },
      [](Backward& d) { clamp_derivative(d, d[1], {}); });
  r.computed(
      "clamp_max clamp_max.Tensor", [](Builder& b, const Args& a) { return clamp(b, a[0], {}, a[1]); },
      [](Backward& d) { clamp_derivative(d, {}, d[1]); });
  r.computed(overloads("lerp"), lerp);
  r.arithmetic("addcmul", add_combined(kMul));
  r.computed("addcdiv", add_combined(kDiv));
}

}  // namespace fulmen::ops
