// The backward ops of activations, as PyTorch's formulas and hand-written backward passes call them.
#include "ops/aten/pointwise.h"
#include "ops/aten/rule_gradient.h"
#include "symbolic/assumptions.h"

namespace fulmen::ops {
namespace {

using namespace prims;

void require_alike(const Arg& first, const Arg& second) {
  const Value& a = first.tensor();
  const Value& b = second.tensor();
  require(is_floating(a.dtype()) && a.dtype() == b.dtype() && a.device() == b.device());
  require(decide_equal(a.sizes(), b.sizes()));
}

// Whose layout the result follows where the two differ.
enum Leader { kCotangent, kOperand };

Value activation_gradient(Builder& b, std::string_view name, const Arg& grad, const Args& forward, Leader leader) {
  require_alike(grad, forward[0]);
  Pointwise p(b, leader == kCotangent ? std::vector{grad, forward[0]} : std::vector{forward[0], grad});
  return p.finish(gradient_by_rule(b, name, forward, grad.tensor()));
}

// (grad, x, options...), where the activation takes (x, options...).
Rule gradient_of(const std::string& name) {
  return [name](Builder& b, const Args& args) {
    Args forward = args;
    forward.positional.erase(forward.positional.begin());
    return activation_gradient(b, name, args[0], forward, kCotangent);
  };
}

Value threshold_gradient(Builder& b, const Args& args) {
  return activation_gradient(b, "threshold", args[0], {args[1], args[2], 0}, kOperand);
}

// (grad, x, slope, x_is_result)
Value leaky_relu_gradient(Builder& b, const Args& args) {
  require(args[3] == Arg(false));
  return activation_gradient(b, "leaky_relu", args[0], {args[1], args[2]}, kOperand);
}

// (grad, alpha, scale, input_scale, x_is_result, x)
Value elu_gradient(Builder& b, const Args& args) {
  require(args[4] == Arg(false));
  return activation_gradient(b, "elu", args[0], {args[5], args[1], args[2], args[3]}, kCotangent);
}

// Without a margin, or with a negative one, the gradient outside [0, 1] is NaN.
Value logit_gradient(Builder& b, const Args& args) {
  require_alike(args[0], args[1]);
  Pointwise p(b, {args[0], args[1], args.get(2, -1.0)}, args[0].tensor().dtype(), Pointwise::kOptions);
  Term x = p.wide(1);
  Term low = p.wide(2)(kMaximum, 0);
  Term inside = p.wide(0) / (x * (1 - x));
  Term is_outside = (x < low) | (x > 1 - low);
  return p.finish(where(is_outside, where(p.wide(2) < 0, std::numeric_limits<double>::quiet_NaN(), low * 0), inside));
}

Value glu_gradient(Builder& b, const Args& args) {
  const Value& x = args[1].tensor();
  int dim = dimension(args[2], x.rank());
  Expr half = floor_div(x.size(dim), 2);
  require(decide_equal(half * 2, x.size(dim)) && half > 0);
  Term value = Term{b, slice(b, x, dim, 0, half)};
  require_alike(args[0], value);
  Term gate = value.of(b.emit_one(aten("sigmoid"), {value.of(slice(b, x, dim, half, half)).wide()}));
  Term passed = value.of(args[0].tensor()).wide() * gate;
  Values halves = {passed.to(x.dtype()), (passed * (1 - gate) * value.wide()).to(x.dtype())};
  return b.emit_one(kCat, {halves, dim});
}

// (grad, x, slope). The slope's gradient is still to be summed.
Values prelu_gradients(Builder& b, const Args& args) {
  require_alike(args[0], args[1]);
  require(args[2].tensor().dtype() == args[1].tensor().dtype());
  Pointwise p(b, {args[1], args[2], args[0]});
  Term is_positive = p[0] > 0;
  return {p.finish(where(is_positive, p[2], p[1] * p[2])), p.finish(where(is_positive, 0, p[0] * p[2]))};
}

Term decay(const Term& x) { return (-x(kAbs))(kExp); }

// On the CPU the second result keeps the decay for backward. On CUDA it is empty.
Values log_sigmoid(Builder& b, const Args& args) {
  require_floating(args[0]);
  const Value& input = args[0].tensor();
  bool is_cuda = input.device().is_cuda();
  Shape strides = is_cuda ? preserved_strides(input.type()) : contiguous_strides(input.sizes());
  auto finish = [&](const Term& result) { return with_strides(b, result.to(input.dtype()), strides); };
  Term x = Term{b, input}.wide();
  return {finish(x(kMinimum, 0) - decay(x)(kLog1p)),
          is_cuda ? full(b, {0}, 0, input.dtype(), input.device()) : finish(decay(x))};
}

// (grad, x, buffer)
Value log_sigmoid_gradient(Builder& b, const Args& args) {
  require_alike(args[0], args[1]);
  Term g{b, args[0].tensor()};
  Term x = g.of(args[1].tensor()).wide();
  bool is_cuda = x.value.device().is_cuda();
  if (!is_cuda) require_alike(args[1], args[2]);
  Term z = is_cuda ? decay(x) : x.of(args[2].tensor()).wide();
  Term gradient = g.wide() * (where(x < 0, 1, z) / (z + 1));
  return with_strides(b, gradient.to(g.value.dtype()), preserved_strides(g.value.type()));
}

// (grad, result, dim, input_dtype)
Rule softmax_gradient(Term (*formula)(const Term& g, const Term& y, const Dims& dims)) {
  return [formula](Builder& b, const Args& args) {
    require_alike(args[0], args[1]);
    Term y{b, args[1].tensor()};
    require(args[3] == Arg(y.value.dtype()));
    Term gradient = formula(y.of(args[0].tensor()).wide(), y.wide(), {dimension(args[2], y.value.rank())});
    return with_strides(b, gradient.to(y.value.dtype()), contiguous_strides(y.value.sizes()));
  };
}

}  // namespace

void define_activation_gradients(Registry& r) {
  auto define = [&](const std::string& name, const Rule& rule) { r.computed(name, rule, by_pytorch_formula); };
  for (std::string name : {"gelu", "silu", "mish", "softplus", "hardtanh", "hardsigmoid", "hardswish", "hardshrink"}) {
    define(name + "_backward", gradient_of(name));
  }
  define("softshrink_backward", gradient_of("hardshrink"));
  define("threshold_backward", threshold_gradient);
  define("leaky_relu_backward", leaky_relu_gradient);
  define("elu_backward", elu_gradient);
  define("logit_backward", logit_gradient);
  define("glu_backward", glu_gradient);
  r.computed_many("_prelu_kernel_backward", prelu_gradients, by_pytorch_formula);
  r.computed_with_extras("log_sigmoid_forward", log_sigmoid, by_pytorch_formula);
  define("log_sigmoid_backward", log_sigmoid_gradient);
  define("_softmax_backward_data",
         softmax_gradient([](const Term& g, const Term& y, const Dims& dims) { return y * (g - (g * y).sum(dims)); }));
  define("_log_softmax_backward_data",
         softmax_gradient([](const Term& g, const Term& y, const Dims& dims) { return g - y(kExp) * g.sum(dims); }));
}

}  // namespace fulmen::ops
