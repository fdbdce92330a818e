#include <numbers>

#include "ops/backward.h"
#include "ops/tensor.h"

namespace fulmen::prims {
namespace {

using ops::Term;
using ops::where;

// The tensors among `args` share a shape and a device, and from position `first_typed` on a dtype too.
TensorType common_type(const Args& args, size_t first_typed = 0) {
  std::vector<const TensorType*> operands;
  std::optional<DType> dtype;
  for (size_t i = 0; i < args.positional.size(); ++i) {
    if (!args[i].is_tensor()) continue;
    const TensorType& type = args[i].tensor().type();
    operands.push_back(&type);
    require(type.sizes == operands[0]->sizes && type.device == operands[0]->device);
    if (i < first_typed) continue;
    require(dtype.value_or(type.dtype) == type.dtype);
    dtype = type.dtype;
  }
  if (!dtype) throw Declined();
  const Shape& sizes = operands[0]->sizes;
  return {*dtype, operands[0]->device, sizes, elementwise_strides(sizes, operands)};
}

std::vector<TensorType> same_type(const Args& args) { return {common_type(args)}; }

std::vector<TensorType> bool_type(const Args& args) {
  TensorType type = common_type(args);
  type.dtype = DType::kBool;
  return {type};
}

OpInfo elementwise(const char* name, std::string scalar, std::function<void(Backward&)> derivative = {},
                   decltype(OpInfo::shape) shape = same_type) {
  return {.module = "prims",
          .name = name,
          .family = Family::kElementwise,
          .shape = std::move(shape),
          .derivative = std::move(derivative),
          .scalar = std::move(scalar)};
}

OpInfo costly(OpInfo info) {
  info.is_costly = true;
  return info;
}

// A function of one operand, whose gradient is `rule(cotangent, operand, result)` in the math type.
OpInfo unary(const char* name, Term (*rule)(const Term&, const Term&, const Term&)) {
  return elementwise(name, cat("fm_", name, "({0})"), [rule](Backward& d) {
    auto wide = [&](const Value& value) { return Term{d.builder, value}.wide(); };
    d.give(d[0], [&] { return rule(wide(d.grad()), wide(d[0].tensor()), wide(d.result())); });
  });
}

OpInfo step_function(const char* name) {
  return elementwise(name, cat("fm_", name, "({0})"),
                     [](Backward& d) { d.give(d[0], [&] { return ops::full_like(d.builder, d.grad(), 0); }); });
}

using BinaryRule = Term (*)(const Term& g, const Term& a, const Term& b, const Term& y);

OpInfo binary(const char* name, const char* scalar, BinaryRule left, BinaryRule right) {
  return elementwise(name, scalar, [left, right](Backward& d) {
    Term g = Term{d.builder, d.grad()}.wide();
    auto wide = [&](const Arg& operand) {
      if (operand.is_tensor()) return g.of(operand.tensor()).wide();
      return g.of(ops::full(d.builder, {}, operand, g.value.dtype(), g.value.device()));
    };
    d.give(d[0], [&] { return left(g, wide(d[0]), wide(d[1]), wide(d.result())); });
    d.give(d[1], [&] { return right(g, wide(d[0]), wide(d[1]), wide(d.result())); });
  });
}

void pass_through(Backward& d) {
  d.give(d[0], [&] { return d.grad(); });
}

void add_derivative(Backward& d) {
  pass_through(d);
  d.give(d[1], [&] { return d.grad(); });
}

void neg_derivative(Backward& d) {
  d.give(d[0], [&] { return -Term{d.builder, d.grad()}; });
}

void sub_derivative(Backward& d) {
  pass_through(d);
  d.give(d[1], [&] { return -Term{d.builder, d.grad()}; });
}

void mul_derivative(Backward& d) {
  Term g{d.builder, d.grad()};
  d.give(d[0], [&] { return g * d[1]; });
  d.give(d[1], [&] { return g * d[0]; });
}

void where_derivative(Backward& d) {
  Term condition{d.builder, d[0].tensor()};
  d.give(d[1], [&] { return where(condition, d.grad(), 0); });
  d.give(d[2], [&] { return where(condition, 0, d.grad()); });
}

// Ties share the gradient.
Term unless(const Term& loses, const Term& g, const Term& a, const Term& b) {
  return where(loses, 0, where(a.eq(b), g / 2, g));
}

constexpr double kErfSlope = 2 * std::numbers::inv_sqrtpi;

}  // namespace

// Rules name only the terms that they use.
#define UNARY [](const Term& g, [[maybe_unused]] const Term& x, [[maybe_unused]] const Term& y)
#define BINARY \
  [](const Term& g, [[maybe_unused]] const Term& a, [[maybe_unused]] const Term& b, [[maybe_unused]] const Term& y)

// clang-format off
const OpInfo kNeg = elementwise("neg", "-{0}", neg_derivative);
const OpInfo kAbs = unary("abs", UNARY { return g * x(kSign); });
const OpInfo kSign = step_function("sign");
const OpInfo kFloor = step_function("floor");
const OpInfo kCeil = step_function("ceil");
const OpInfo kTrunc = step_function("trunc");
const OpInfo kRound = step_function("round");
const OpInfo kBitwiseNot = elementwise("bitwise_not", "fm_bitwise_not({0})");

const OpInfo kExp = costly(unary("exp", UNARY { return g * y; }));
const OpInfo kExp2 = costly(unary("exp2", UNARY { return g * y * std::numbers::ln2; }));
const OpInfo kExpm1 = costly(unary("expm1", UNARY { return g * (y + 1); }));
const OpInfo kLog = costly(unary("log", UNARY { return g / x; }));
const OpInfo kLog2 = costly(unary("log2", UNARY { return g / (x * std::numbers::ln2); }));
const OpInfo kLog10 = costly(unary("log10", UNARY { return g / (x * std::numbers::ln10); }));
const OpInfo kLog1p = costly(unary("log1p", UNARY { return g / (x + 1); }));
const OpInfo kSqrt = costly(unary("sqrt", UNARY { return g / (y * 2); }));
const OpInfo kRsqrt = costly(unary("rsqrt", UNARY { return g * -0.5 * (y * y * y); }));
const OpInfo kErf = costly(unary("erf", UNARY { return (-(x * x))(kExp) * kErfSlope * g; }));
const OpInfo kRoughErfPlusOne = costly(unary("rough_erf_plus_one", UNARY { return (-(x * x))(kExp) * kErfSlope * g; }));
const OpInfo kRoughSigmoid = costly(unary("rough_sigmoid", UNARY { return g * (1 - y) * y; }));
const OpInfo kErfc = costly(unary("erfc", UNARY { return (-(x * x))(kExp) * -kErfSlope * g; }));
const OpInfo kSin = costly(unary("sin", UNARY { return g * x(kCos); }));
const OpInfo kCos = costly(unary("cos", UNARY { return g * -x(kSin); }));
const OpInfo kTan = costly(unary("tan", UNARY { return g * (y * y + 1); }));
const OpInfo kAsin = costly(unary("asin", UNARY { return g * (1 - x * x)(kRsqrt); }));
const OpInfo kAcos = costly(unary("acos", UNARY { return g * -(1 - x * x)(kRsqrt); }));
const OpInfo kAtan = costly(unary("atan", UNARY { return g / (x * x + 1); }));
const OpInfo kSinh = costly(unary("sinh", UNARY { return g * x(kCosh); }));
const OpInfo kCosh = costly(unary("cosh", UNARY { return g * x(kSinh); }));
const OpInfo kTanh = costly(unary("tanh", UNARY { return g * (1 - y * y); }));
const OpInfo kAsinh = costly(unary("asinh", UNARY { return g * (x * x + 1)(kRsqrt); }));
const OpInfo kAcosh = costly(unary("acosh", UNARY { return g * (x * x - 1)(kRsqrt); }));
const OpInfo kAtanh = costly(unary("atanh", UNARY { return g / (1 - x * x); }));

const OpInfo kAdd = elementwise("add", "{0} + {1}", add_derivative);
const OpInfo kSub = elementwise("sub", "{0} - {1}", sub_derivative);
const OpInfo kMul = elementwise("mul", "{0} * {1}", mul_derivative);

// On integers these two truncate, and the divisor is a number other than 0 and -1.
const OpInfo kDiv = binary("div", "{0} / {1}", BINARY { return g / b; }, BINARY { return -g * (a / b / b); });
const OpInfo kFmod = costly(binary("fmod", "fm_fmod({0}, {1})",
                                   BINARY { return g; },
                                   BINARY { return -g * (a / b)(kTrunc); }));

const OpInfo kPow = costly(binary("pow", "fm_pow({0}, {1})",
                                  BINARY { return where(b.eq(0), 0, g * (b * a(kPow, b - 1))); },
                                  BINARY { return g * where(a.eq(0) & (b >= 0), 0, y * a(kLog)); }));
const OpInfo kAtan2 = costly(binary("atan2", "fm_atan2({0}, {1})",
                                    BINARY { return g * b * where((a * a + b * b).eq(0), 0, 1 / (a * a + b * b)); },
                                    BINARY { return g * -a * where((a * a + b * b).eq(0), 0, 1 / (a * a + b * b)); }));
const OpInfo kCopysign = binary("copysign", "fm_copysign({0}, {1})",
                                BINARY { return g * where(a.eq(0), 0, y / a); },
                                BINARY { return g.of(ops::full_like(g.b, g, 0)); });
const OpInfo kMaximum = binary("maximum", "fm_maximum({0}, {1})",
                               BINARY { return unless(a < b, g, a, b); },
                               BINARY { return unless(a > b, g, a, b); });
const OpInfo kMinimum = binary("minimum", "fm_minimum({0}, {1})",
                               BINARY { return unless(a > b, g, a, b); },
                               BINARY { return unless(a < b, g, a, b); });
// clang-format on

#undef UNARY
#undef BINARY

const OpInfo kBitwiseAnd = elementwise("bitwise_and", "{0} & {1}");
const OpInfo kBitwiseOr = elementwise("bitwise_or", "{0} | {1}");
const OpInfo kBitwiseXor = elementwise("bitwise_xor", "{0} ^ {1}");

const OpInfo kEq = elementwise("eq", "{0} == {1}", {}, bool_type);
const OpInfo kNe = elementwise("ne", "{0} != {1}", {}, bool_type);
const OpInfo kLt = elementwise("lt", "{0} < {1}", {}, bool_type);
const OpInfo kLe = elementwise("le", "{0} <= {1}", {}, bool_type);
const OpInfo kGt = elementwise("gt", "{0} > {1}", {}, bool_type);
const OpInfo kGe = elementwise("ge", "{0} >= {1}", {}, bool_type);

const OpInfo kWhere = elementwise("where", "{0} ? {1} : {2}", where_derivative, [](const Args& args) {
  require(args[0].tensor().dtype() == DType::kBool);
  return std::vector{common_type(args, 1)};
});

const OpInfo kConvert = elementwise("convert", "{0}", pass_through, [](const Args& args) {
  const TensorType& x = args[0].tensor().type();
  return std::vector{TensorType{args[1].as<DType>(), x.device, x.sizes, preserved_strides(x)}};
});

const OpInfo kCopy = elementwise("copy", "{0}", pass_through, [](const Args& args) {
  TensorType type = args[0].tensor().type();
  type.strides = args[1].shape();
  return std::vector{type};
});

const OpInfo kOverwrite = elementwise("overwrite", "{1}", pass_through);
const OpInfo kCheckIndex = elementwise("check_index", "");

}  // namespace fulmen::prims
