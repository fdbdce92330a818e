#include "ops/aten/numbers.h"
#include "ops/aten/pointwise.h"
#include "symbolic/assumptions.h"

namespace fulmen::ops {
namespace {

using namespace prims;

enum LossReduction { kNoReduction, kMeanReduction, kSumReduction };

// (scores, target, weight, reduction, ignore_index). Per-sample terms are columns.
struct Likelihood {
  Term scores, counted, target, weight;

  Likelihood(Builder& b, const Args& args)
      : scores{b, args[0].tensor()}, counted(scores), target(scores), weight(scores) {
    const Value& x = scores;
    const Value& labels = args[1].tensor();
    require(x.rank() == 2 && x.numel() != 0 && is_floating(x.dtype()) && x.size(1) > 0);
    require(labels.dtype() == DType::kI64 && labels.device() == x.device());
    require(decide_equal(labels.sizes(), Shape{x.size(0)}));
    Term column = scores.of(unsqueeze(b, labels, {1}));
    counted.value = column.ne(args[4]);
    target.value = b.emit_one(kCheckIndex, {where(counted, column, 0), x.size(1), "IndexError"});
    weight.value = counted.to(math_type(x.dtype()));
    if (args[2].is_none()) return;
    const Value& classes = args[2].tensor();
    require(classes.dtype() == x.dtype() && decide_equal(classes.sizes(), Shape{x.size(1)}));
    weight.value = where(counted, at_target(broadcast(b, classes, x.sizes())), 0);
  }

  Term at_target(const Value& rows) const { return scores.of(scores.b.emit_one(kGather, {rows, 1, target})).wide(); }
  Term total_weight() const { return weight.sum({0, 1}); }
};

Values nll_loss(Builder& b, const Args& args) {
  Likelihood l(b, args);
  const Value& x = l.scores;
  Term losses = where(l.counted, -l.at_target(x) * l.weight, 0);
  if (args[3].integer() == kNoReduction) {
    return {squeeze(b, losses.to(x.dtype()), {1}), full(b, {}, 0, x.dtype(), x.device())};
  }
  Term total = args[3].integer() == kMeanReduction ? losses.sum({0, 1}) / l.total_weight() : losses.sum({0, 1});
  return {reshape(b, total.to(x.dtype()), {}), reshape(b, l.total_weight().to(x.dtype()), {})};
}

void nll_loss_derivative(Backward& d) {
  Builder& b = d.builder;
  d.give(d[0], [&] {
    Likelihood l(b, d.op.args);
    const Value& x = l.scores;
    Term g = l.scores.of(reshape(b, d.grad(), {d.grad().numel(), 1})).wide();
    Term share = d[3].integer() == kMeanReduction ? g / l.total_weight() : g;
    return where(l.target.eq(positions(b, x.sizes(), 1, x.device())), where(l.counted, -share * l.weight, 0), 0);
  });
}

Value reduce_losses(const Pointwise& p, const Term& losses, const Arg& how) {
  int64_t reduction = how.is_none() ? int64_t{kMeanReduction} : how.integer();
  if (reduction == kNoReduction) return p.finish(losses);
  Dims dims = all_dims(losses.value.rank());
  return reshape(losses.b, (reduction == kMeanReduction ? losses.mean(dims) : losses.sum(dims)).to(p.dtype()), {});
}

// (input, target, reduction, ...)
Rule regression_loss(Term (*loss)(const Term& error, const Args& args), bool follows_input = false) {
  return [loss, follows_input](Builder& b, const Args& args) {
    Pointwise p(b, {args[0], args[1]});
    require(is_floating(p.dtype()) && args[0].tensor().dtype() == args[1].tensor().dtype());
    if (follows_input) p.lay_out_like(0);
    return reduce_losses(p, loss(p.wide(0) - p.wide(1), args), args[2]);
  };
}

Term huber(const Term& error, const Args& args) {
  Arg knee = args.get(3, 1.0);
  require(is_positive(knee));
  return where(error(kAbs) < knee, error * error * 0.5, (error(kAbs) - arithmetic(error, kMul, 0.5, knee)) * knee);
}

// (input, target, weight, pos_weight, reduction)
Value logistic_loss(Builder& b, const Args& args) {
  Pointwise p(b, {args[0], args[1]});
  require(is_floating(p.dtype()) && args[0].tensor().type() == args[1].tensor().type());
  require(args[2].is_none() && args[3].is_none());
  p.lay_out_like(1);
  Term x = p.wide(0);
  return reduce_losses(p, (1 - p.wide(1)) * x - (x(kMinimum, 0) - (-x(kAbs))(kExp)(kLog1p)), args[4]);
}

}  // namespace

void define_losses(Registry& r) {
  r.computed_with_extras("nll_loss_forward", nll_loss, nll_loss_derivative);
  r.computed("mse_loss", regression_loss([](const Term& error, const Args&) { return error * error; }));
  r.computed("huber_loss", regression_loss(huber, true));
  r.computed("smooth_l1_loss", regression_loss([](const Term& error, const Args& args) {
               return huber(error, args) / args.get(3, 1.0);
             }));
  r.computed("binary_cross_entropy_with_logits", logistic_loss, by_pytorch_formula);
}

}  // namespace fulmen::ops
