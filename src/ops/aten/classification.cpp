// Losses with one label for each element or pixel.
#include "ops/aten/rule_gradient.h"
#include "ops/cross_entropy.h"
#include "symbolic/assumptions.h"

namespace fulmen::ops {
namespace {

using namespace prims;

bool is_mean(const Arg& reduction) { return reduction.is_none() || reduction == Arg(1); }
bool is_unreduced(const Arg& reduction) { return reduction == Arg(0); }

// (scores, target, weight, reduction, ignore_index), with a row for each pixel.
Args pixels_as_rows(Builder& b, Args args) {
  const Value scores = args[0].tensor();
  const Value labels = args[1].tensor();
  require(scores.rank() == 4 && decide_equal(labels.sizes(), Shape{scores.size(0), scores.size(2), scores.size(3)}));
  args.positional[0] = reshape(b, permute(b, scores, {0, 2, 3, 1}), {labels.numel(), scores.size(1)});
  args.positional[1] = reshape(b, labels, {labels.numel()});
  return args;
}

Values pixel_likelihood(Builder& b, const Args& args) {
  // The CPU's backward refuses other layouts.
  require(args[0].tensor().device().is_cuda() || is_contiguous(args[0].tensor().type()));
  Values results = b.emit(aten("nll_loss_forward"), pixels_as_rows(b, args));
  if (is_unreduced(args[3])) results[0] = reshape(b, results[0], args[1].tensor().sizes());
  return results;
}

void pixel_likelihood_derivative(Backward& d) {
  Builder& b = d.builder;
  const Value& x = d[0].tensor();
  d.give(x, [&] {
    Value rows = gradient_by_rule(b, "nll_loss_forward", pixels_as_rows(b, d.op.args), d.grad());
    Value pixels = reshape(b, rows, {x.size(0), x.size(2), x.size(3), x.size(1)});
    return with_strides(b, permute(b, pixels, {0, 3, 1, 2}), contiguous_strides(x.sizes()));
  });
}

// (logits, labels, class_weights, reduction, ignore_index, label_smoothing), with the classes next to each other.
Value cross_entropy(Builder& b, const Args& args) {
  const Value& logits = args[0].tensor();
  const Value& labels = args[1].tensor();
  require(logits.rank() >= 2 && labels.rank() == logits.rank() - 1 && (logits.rank() == 2 || logits.strides()[1] == 1));
  require(is_floating(logits.dtype()) && labels.dtype() == DType::kI64 && labels.device() == logits.device());
  Shape rows = logits.sizes();
  rows.erase(rows.begin() + 1);
  require(logits.numel() != 0 && logits.size(1) > 0 && decide_equal(labels.sizes(), rows));
  if (Value weights = args[2].tensor_or_none()) {
    require(weights.dtype() == logits.dtype() && weights.device() == logits.device() &&
            decide_equal(weights.sizes(), Shape{logits.size(1)}));
  }
  double smoothing = args.get(5, 0.0).number();
  require(smoothing >= 0 && smoothing <= 1 && (is_mean(args[3]) || is_unreduced(args[3]) || args[3] == Arg(2)));
  return convert(b, wide_cross_entropy(b, args), logits.dtype());
}

// A prediction and its target, in the math type.
struct Binary {
  Value input;
  Term x, target;

  Binary(Builder& b, const Arg& prediction, const Arg& labels)
      : input(prediction.tensor()), x(Term{b, input}.wide()), target(beside(labels)) {
    require(is_floating(input.dtype()) && decide_equal(input.sizes(), target.value.sizes()));
  }

  Term beside(const Arg& operand) const {
    require(operand.tensor().dtype() == input.dtype() && operand.tensor().device() == input.device());
    return x.of(operand.tensor()).wide();
  }
  Term weighted(const Term& term, const Arg& weight) const {
    return weight.is_none() ? term : term * broadcast(x.b, beside(weight), input.sizes());
  }
  Value like_input(const Term& result) const {
    return with_strides(x.b, result.to(input.dtype()), preserved_strides(input.type()));
  }
  Value reduced(const Term& losses, const Arg& reduction) const {
    if (is_unreduced(reduction)) return like_input(losses);
    require(is_mean(reduction) || reduction == Arg(2));
    return convert(x.b, x.b.emit_one(aten(is_mean(reduction) ? "mean" : "sum"), {losses}), input.dtype());
  }
};

// Fails the call, as eager does, wherever `holds` is false.
Term asserted(const Term& value, const Term& holds) {
  Term checked = value.of(value.b.emit_one(kCheckIndex, {(~holds).to(DType::kI64), 1, "RuntimeError"}));
  return where(checked.eq(0), value, 0);
}

// (probabilities, target, weight, reduction)
Value binary_cross_entropy(Builder& b, const Args& args) {
  Binary l(b, args[0], args[1]);
  constexpr int kLeastLog = -100;
  Term losses = (l.target - 1) * (-l.x)(kLog1p)(kMaximum, kLeastLog) - l.target * l.x(kLog)(kMaximum, kLeastLog);
  Term are_probabilities = (l.x >= 0) & (l.x <= 1) & (l.target >= 0) & (l.target <= 1);
  return l.reduced(l.weighted(asserted(losses, are_probabilities), args[2]), args[3]);
}

// (grad, probabilities, target, weight, reduction)
Value binary_cross_entropy_gradient(Builder& b, const Args& args) {
  Binary l(b, args[1], args[2]);
  constexpr auto kLeastVariance = static_cast<double>(1e-12F);
  Term g = l.x.of(broadcast(b, l.beside(args[0]), l.input.sizes()));
  Term gradient = l.weighted(g * (l.x - l.target) / ((1 - l.x) * l.x)(kMaximum, kLeastVariance), args[3]);
  return l.like_input(is_mean(args[4]) ? gradient / l.input.numel() : gradient);
}

Value soft_margin(Builder& b, const Args& args) {
  Binary l(b, args[0], args[1]);
  require(is_dense(l.input.type()));
  return l.reduced((-l.x * l.target)(kExp)(kLog1p), args[2]);
}

// Eager's formula leaves the target out.
void soft_margin_derivative(Backward& d) {
  if (d.wants(d[1].tensor())) return by_pytorch_formula(d);
  Binary l(d.builder, d[0], d[1]);
  d.give(d[0], [&] {
    Term odds = (-l.x * l.target)(kExp);
    Term gradient = -l.target * odds / (odds + 1) * l.beside(d.grad());
    return is_mean(d[2]) ? gradient / l.input.numel() : gradient;
  });
}

}  // namespace

void define_classification_losses(Registry& r) {
  r.computed_with_extras("nll_loss2d_forward", pixel_likelihood, pixel_likelihood_derivative);
  r.computed("cross_entropy_loss", cross_entropy);
  r.computed("binary_cross_entropy", binary_cross_entropy, by_pytorch_formula);
  r.computed("binary_cross_entropy_backward", binary_cross_entropy_gradient, by_pytorch_formula);
  r.computed("soft_margin_loss", soft_margin, soft_margin_derivative);
}

}  // namespace fulmen::ops
