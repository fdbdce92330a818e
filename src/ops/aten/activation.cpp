#include <numbers>

#include "ops/aten/numbers.h"
#include "ops/aten/pointwise.h"
#include "ops/matmul.h"
#include "symbolic/assumptions.h"

namespace fulmen::ops {
namespace {

using namespace prims;

// What a gradient formula may use, in the math type: the cotangent, the operand and the result.
struct Point {
  Term g, x, y;
  const Args& args;
};

using Function = Term (*)(const Term& x, const Args& args);
using Gradient = Term (*)(const Point& p);

void activation(Registry& r, std::string_view name, Function function, Gradient gradient) {
  auto rule = [function](Builder& b, const Args& args) {
    Pointwise p(b, {args[0]});
    require(is_floating(p.dtype()));
    return p.finish(function(p.wide(0), args));
  };
  r.computed(name, rule, [gradient](Backward& d) {
    auto wide = [&](const Value& value) { return Term{d.builder, value}.wide(); };
    d.give(d[0], [&] { return gradient({wide(d.grad()), wide(d[0].tensor()), wide(d.result()), d.op.args}); });
  });
}

Arg option(const Args& args, size_t position, double fallback) {
  Arg number = args.get(position, fallback);
  require(number.is_number());
  return number;
}

// These kernels compare in the operand's own dtype.
Arg shrink_margin(const Term& x, const Args& args) {
  return rounded_option(x, option(args, 1, 0.5), args[0].tensor().dtype());
}
Arg threshold(const Term& x, const Args& args) {
  return x.value.device().is_cuda() ? rounded_option(x, args[1], args[0].tensor().dtype()) : args[1];
}

// With half types, a GPU would take longer over the exact functions than over their memory.
bool may_be_rough(const Args& args) { return is_half_on_gpu(args[0].tensor()); }

Term sigmoid(const Term& x, const Args& args) { return may_be_rough(args) ? x(kRoughSigmoid) : 1 / ((-x)(kExp) + 1); }
Term between(const Term& x, const Arg& low, const Arg& high) { return x(kMaximum, low)(kMinimum, high); }

constexpr double kRootHalf = std::numbers::sqrt2 / 2;
constexpr double kRootTwoOverPi = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
constexpr double kGeluCubic = 0.044715;

bool uses_tanh(const Args& args) {
  const Arg& approximation = args.keyword("approximate");
  require(approximation.is_none() || approximation == Arg("none") || approximation == Arg("tanh"));
  return approximation == Arg("tanh");
}

Term gelu_tanh(const Term& x) { return ((x + x * x * x * kGeluCubic) * kRootTwoOverPi)(kTanh); }

// Twice the normal distribution function.
Term gelu_gate(const Term& x, const Args& args) {
  if (uses_tanh(args)) return gelu_tanh(x) + 1;
  return may_be_rough(args) ? (x * kRootHalf)(kRoughErfPlusOne) : (x * kRootHalf)(kErf) + 1;
}

Term gelu_gate_slope(const Term& x, const Args& args) {
  if (!uses_tanh(args))
    return may_be_rough(args) ? (x * x * (-0.5 * std::numbers::log2e))(kExp2) : (x * x * -0.5)(kExp);
  Term tanh = gelu_tanh(x);
  return (1 - tanh * tanh) * (x * x * (3 * kGeluCubic) + 1);
}

Term gelu_gradient(const Point& p) {
  return p.g * (gelu_gate(p.x, p.args) * 0.5 + p.x * gelu_gate_slope(p.x, p.args) * (0.5 * kRootTwoOverPi));
}

Term elu(const Term& x, const Args& args) {
  Arg scale = option(args, 2, 1);
  return where(x > 0, x * scale, (x * option(args, 3, 1))(kExpm1)*arithmetic(x, kMul, option(args, 1, 1), scale));
}

Term elu_gradient(const Point& p) {
  Arg scale = option(p.args, 2, 1);
  Arg input_scale = option(p.args, 3, 1);
  Arg slope = arithmetic(p.x, kMul, arithmetic(p.x, kMul, input_scale, option(p.args, 1, 1)), scale);
  return where(p.x <= 0, p.g * (p.x * input_scale)(kExp)*slope, p.g * scale);
}

Term softplus(const Term& x, const Args& args) {
  Term scaled = x * option(args, 1, 1);
  return where(scaled > option(args, 2, 20), x, scaled(kExp)(kLog1p) / option(args, 1, 1));
}

Term softplus_gradient(const Point& p) {
  Term scaled = p.x * option(p.args, 1, 1);
  return where(scaled > option(p.args, 2, 20), p.g, p.g * sigmoid(scaled, p.args));
}

Term mish_gate(const Term& x) { return x(kExp)(kLog1p)(kTanh); }

Value glu(Builder& b, const Args& args) {
  const Value& x = args[0].tensor();
  int dim = dimension(args.get(1, -1), x.rank());
  require(is_floating(x.dtype()) && decide_equal(floor_mod(x.size(dim), 2), 0));
  Expr half = floor_div(x.size(dim), 2);
  Pointwise p(b, {slice(b, x, dim, 0, half), slice(b, x, dim, half, half)});
  return p.finish(p.wide(0) * sigmoid(p.wide(1), args));
}

}  // namespace

void define_activations(Registry& r) {
  // clang-format off
  activation(r, "relu",
             [](const Term& x, const Args&) { return where(x < 0, 0, x); },
             [](const Point& p) { return where(p.y <= 0, 0, p.g); });
  activation(r, "sigmoid",
             [](const Term& x, const Args& args) { return sigmoid(x, args); },
             [](const Point& p) { return p.g * (1 - p.y) * p.y; });
  activation(r, "silu",
             [](const Term& x, const Args& args) { return x * sigmoid(x, args); },
             [](const Point& p) {
               Term gate = sigmoid(p.x, p.args);
               return p.g * gate * (p.x * (1 - gate) + 1);
             });
  activation(r, "gelu",
             [](const Term& x, const Args& args) { return x * 0.5 * gelu_gate(x, args); },
             gelu_gradient);
  activation(r, "mish",
             [](const Term& x, const Args&) { return x * mish_gate(x); },
             [](const Point& p) {
               Term gate = mish_gate(p.x);
               return p.g * (gate + p.x * sigmoid(p.x, p.args) * (1 - gate * gate));
             });
  activation(r, "leaky_relu",
             [](const Term& x, const Args& args) { return where(x > 0, x, x * option(args, 1, 0.01)); },
             [](const Point& p) { return where(p.x > 0, p.g, p.g * option(p.args, 1, 0.01)); });
  activation(r, "hardtanh",
             [](const Term& x, const Args& args) { return between(x, option(args, 1, -1), option(args, 2, 1)); },
             [](const Point& p) {
               return where((p.x <= option(p.args, 1, -1)) | (p.x >= option(p.args, 2, 1)), 0, p.g);
             });
  activation(r, "hardsigmoid",
             [](const Term& x, const Args&) { return between(x + 3, 0, 6) / 6; },
             [](const Point& p) { return where((p.x > -3) & (p.x < 3), p.g / 6, 0); });
  activation(r, "hardswish",
             [](const Term& x, const Args&) { return x * between(x + 3, 0, 6) / 6; },
             [](const Point& p) { return where(p.x <= -3, 0, where(p.x < 3, p.g * (p.x / 3 + 0.5), p.g)); });
  activation(r, "threshold",
             [](const Term& x, const Args& args) { return where(x <= threshold(x, args), args[2], x); },
             [](const Point& p) { return where(p.x <= threshold(p.x, p.args), 0, p.g); });
  activation(r, "hardshrink",
             [](const Term& x, const Args& args) { return where(x(kAbs) <= shrink_margin(x, args), 0, x); },
             [](const Point& p) { return where(p.x(kAbs) <= shrink_margin(p.x, p.args), 0, p.g); });
  // clang-format on
  activation(r, "elu", elu, elu_gradient);
  activation(r, "softplus", softplus, softplus_gradient);
  r.computed("glu", glu, by_pytorch_formula);
}

}  // namespace fulmen::ops
