#include "ops/cross_entropy.h"

#include <algorithm>
#include <limits>

#include "ops/backward.h"
#include "symbolic/assumptions.h"

namespace fulmen::ops {
namespace {

using namespace prims;

constexpr int kUnreduced = 0;
constexpr int kMean = 1;
constexpr int kUsualIgnoredLabel = -100;

Term checked_labels(Builder& b, const Args& args) {
  Term labels = where(is_counted(b, args), unsqueeze(b, args[1].tensor(), {1}), 0);
  return labels.of(b.emit_one(kCheckIndex, {labels, args[0].tensor().size(1), "IndexError"}));
}

// What each row counts for in a mean.
Term counted_weight(Builder& b, const Args& args) {
  const Value& logits = args[0].tensor();
  if (args[2].is_none()) return is_counted(b, args).to(logits.dtype());
  Value weights = broadcast(b, args[2].tensor(), logits.sizes());
  return where(is_counted(b, args), b.emit_one(kGather, {weights, 1, checked_labels(b, args)}), 0);
}

// What has one number for each row is a column.
struct Rows {
  Term x, counted, labels, label_weight, largest, shifted, log_total;
  Value class_weights;
  double smoothing;

  Rows(Builder& b, const Args& args)
      : x{b, args[0].tensor()},
        counted(is_counted(b, args)),
        labels(checked_labels(b, args)),
        label_weight(counted_weight(b, args) * (1 - args[5].number())),
        largest(x.of(reduce(b, kAmax, x, {1}, true))),
        shifted(x - largest),
        log_total(shifted(kExp).sum({1})(kLog)),
        class_weights(args[2].tensor_or_none()),
        smoothing(args[5].number()) {}

  Expr classes() const { return x.value.size(1); }
  Term weighted(const Term& term) const { return class_weights ? term * class_weights : term; }
  Term times_mean_weight(const Term& term) const { return class_weights ? term * x.of(class_weights).mean({0}) : term; }

  Term is_label() const {
    DType narrow = known_at_most(classes(), std::numeric_limits<int32_t>::max()) ? DType::kI32 : DType::kI64;
    return labels.to(narrow).eq(x.of(x.b.emit_one(kIota, {classes(), x.value.device()})).to(narrow));
  }
};

Values losses(Builder& b, const Args& args) {
  Rows r(b, args);
  Term picked = r.x.of(b.emit_one(kGather, {r.x, 1, r.labels}));
  Term loss = (r.log_total - (picked - r.largest)) * r.label_weight;
  // The logits are summed unshifted, so that the sum need not wait for the maximum.
  if (r.smoothing > 0)
    loss.value = loss + (r.times_mean_weight(r.largest + r.log_total) - r.weighted(r.x).mean({1})) * r.smoothing;
  return {copy(b, squeeze(b, where(r.counted, loss, 0), {1}), {1})};
}

void derivative(Backward& d) {
  d.give(d[0], [&] {
    Rows r(d.builder, d.op.args);
    Term g = where(r.counted, unsqueeze(d.builder, d.grad(), {1}), 0);
    Term at_label = g * r.label_weight;
    Term probabilities = (r.shifted - r.log_total)(kExp);
    if (r.smoothing == 0) return probabilities * at_label - where(r.is_label(), at_label, 0);
    Term spread = g * r.smoothing;
    return probabilities * (at_label + r.times_mean_weight(spread)) - where(r.is_label(), at_label, 0) -
           r.weighted(spread / r.classes());
  });
}

}  // namespace

const OpInfo kCrossEntropy = {.module = "ltorch",
                              .name = "cross_entropy_loss",
                              .target = "aten::cross_entropy_loss",
                              .family = Family::kComposite,
                              .decompose = losses,
                              .derivative = derivative};

Term is_counted(Builder& b, const Args& args) { return Term{b, unsqueeze(b, args[1].tensor(), {1})}.ne(args[4]); }

// Eager does not save the logits. The copy, which CSE removes, keeps autodiff from seeming to.
Value own_logits(Builder& b, const Value& logits) {
  return is_half(logits.dtype()) ? convert(b, logits, DType::kF32) : copy(b, logits, preserved_strides(logits.type()));
}

Value wide_cross_entropy(Builder& b, const Args& args) {
  const Value& logits = args[0].tensor();
  const Value& labels = args[1].tensor();
  Dims classes_last = all_dims(logits.rank());
  std::rotate(classes_last.begin() + 1, classes_last.begin() + 2, classes_last.end());
  Value rows = own_logits(b, reshape(b, permute(b, logits, classes_last), {labels.numel(), logits.size(1)}));
  Arg weights = args[2].is_none() ? Arg() : convert(b, args[2].tensor(), rows.dtype());
  Args by_rows{rows,       reshape(b, labels, {labels.numel()}), weights,
               kUnreduced, args.get(4, kUsualIgnoredLabel),      args.get(5, 0.0).number()};
  Term losses{b, b.emit_one(kCrossEntropy, by_rows)};
  int64_t reduction = args.get(3, kMean).integer();
  if (reduction == kUnreduced) return reshape(b, losses, labels.sizes());
  return reshape(b, reduction == kMean ? losses.sum({0}) / counted_weight(b, by_rows).sum({0, 1}) : losses.sum({0}),
                 {});
}

}  // namespace fulmen::ops
