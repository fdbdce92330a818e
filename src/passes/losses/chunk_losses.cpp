#include "passes/losses/chunk_losses.h"

#include <algorithm>
#include <utility>

#include "ops/cross_entropy.h"
#include "ops/matmul.h"
#include "passes/autodiff/autodiff.h"
#include "passes/losses/projection.h"
#include "passes/losses/recognize_losses.h"
#include "passes/simplify/dce.h"
#include "passes/simplify/flatten.h"

namespace fulmen {
namespace {

using namespace ops;

constexpr int64_t kLeastLogits = 1 << 24;
constexpr int64_t kMostChunks = 8;

// Each chunk reads the weight and updates its gradient, which takes this many rows to be worth it.
constexpr int64_t kLeastChunkRows = 1024;

// Losses with one projection, and the ops that do nothing with them but scale them and add them up.
struct Tally {
  std::vector<const Op*> losses;
  std::vector<Projection> projections;
  std::vector<OpRef> ops;  // The losses too.

  const Value& result() const { return ops.back()->result(); }
  bool is_total() const { return result().numel() == 1; }
};

bool is_linear_in(const Op& op, size_t position) {
  if (op.is(prims::kDiv)) return position == 0 && op.args[0].is_tensor();
  if (op.is(prims::kConvert)) return is_floating(op.result().dtype());
  const auto linear = {&prims::kMul,     &prims::kNeg,     &prims::kWhere, &prims::kSum, &prims::kCopy,
                       &prims::kReshape, &prims::kPermute, &prims::kSlice, &prims::kCat};
  return std::ranges::count(linear, op.info) > 0;
}

class TallyFinder {
 public:
  TallyFinder(const Trace& trace, const ValueSet& active) : active_(active), uses_(trace), finder_(uses_, active) {
    for (const OpRef& op : trace.ops) {
      if (op->checkpoint == 0) op->is(kCrossEntropy) ? start(op) : extend(op);
    }
  }

  ValueMap<Tally> tallies;  // By result.

 private:
  void start(const OpRef& loss) {
    const Value& logits = loss->args[0].tensor();
    std::optional<Projection> projection = finder_.find(logits, 1);
    if (projection && active_.contains(logits) == active_.contains(loss->result()))
      tallies[loss->result()] = {{loss.get()}, {*projection}, {loss}};
  }

  bool can_join(const Tally& a, const Tally& b) const {
    const Args& first = a.losses[0]->args;
    const Args& second = b.losses[0]->args;
    return finder_.are_alike(a.projections[0], b.projections[0]) && first[4] == second[4] && first[5] == second[5] &&
           finder_.is_same(first[2].tensor_or_none(), second[2].tensor_or_none());
  }

  void extend(const OpRef& op) {
    Values operands = op->args.tensors();
    Values parts;
    for (size_t i = 0; i < operands.size(); ++i) {
      auto found = tallies.find(operands[i]);
      if (found == tallies.end()) {
        if (active_.contains(operands[i])) return;
        continue;
      }
      if (!is_linear_in(*op, i) || uses_.count(operands[i]) != 1) return;
      if (active_.contains(operands[i]) != active_.contains(op->result())) return;
      if (found->second.is_total() && op->result().numel() != 1) return;
      if (!parts.empty() && !(op->is(prims::kCat) && can_join(tallies[parts[0]], found->second))) return;
      parts.push_back(operands[i]);
    }
    if (parts.empty()) return;
    Tally& joined = tallies[op->result()];
    for (const Value& part : parts) {
      Tally tally = std::move(tallies.extract(part).mapped());
      std::ranges::move(tally.losses, std::back_inserter(joined.losses));
      std::ranges::move(tally.projections, std::back_inserter(joined.projections));
      std::ranges::move(tally.ops, std::back_inserter(joined.ops));
    }
    joined.ops.push_back(op);
  }

  const ValueSet& active_;
  SoleUses uses_;
  ProjectionFinder finder_;
};

int64_t count_chunks(const Tally& tally, const ValueSet& active) {
  const Projection& projection = tally.projections[0];
  int64_t rows = 0;
  for (const Op* loss : tally.losses) rows += loss->result().size(0).estimate();
  if (rows * tally.losses[0]->args[0].tensor().size(1).estimate() < kLeastLogits) return 1;
  int64_t least_rows = kLeastChunkRows;
  if (active.contains(tally.result())) {
    // Float16 needs its loss scaled before the gradients are rounded, and the scale comes later.
    if (projection.stored_weight().dtype() == DType::kF16) return 1;
    // A gradient that sums over the rows has to know how each of them counts.
    bool trains_weight = active.contains(projection.stored_weight());
    if ((trains_weight || active.contains(projection.bias)) && !tally.is_total()) return 1;
    // A chunk that is smaller than the weight's gradient saves little, and each one passes over all of that.
    if (trains_weight) least_rows = std::max(least_rows, projection.width().estimate());
  }
  return std::min(kMostChunks, rows / least_rows);
}

Value join(Builder& b, const Values& parts) {
  return parts.size() == 1 ? parts[0] : b.emit_one(prims::kCat, {parts, 0});
}

// Appends the backward pass of some ops with one result, and gives the gradients of `inputs`.
Values pull_back(Builder& b, const std::vector<OpRef>& ops, const Values& inputs, const Value& cotangent) {
  Trace forward = b.scratch_trace();
  forward.inputs = inputs;
  forward.ops = ops;
  forward.outputs = {ops.back()->result()};
  ValueSet active(inputs.begin(), inputs.end());
  for (const OpRef& op : ops) active.insert(op->result());
  Trace backward = differentiate(forward, active, {cotangent}, {});
  for (const OpRef& op : backward.ops) b.append(op);
  return backward.outputs;
}

class Chunker {
 public:
  Chunker(Builder& b, const Tally& tally, const ValueSet& active)
      : b_(b.at(*tally.losses[0])),
        tally_(tally),
        projection_(tally.projections[0]),
        loss_args_(tally.losses[0]->args),
        weight_(projection_.weight(b)),
        is_tracked_(active.contains(tally.result())),
        trains_weight_(is_tracked_ && active.contains(projection_.stored_weight())),
        trains_bias_(is_tracked_ && active.contains(projection_.bias)) {
    Values features;
    Values labels;
    for (size_t i = 0; i < tally.losses.size(); ++i) {
      labels.push_back(tally.losses[i]->args[1].tensor());
      features.push_back(tally.projections[i].features(b));
    }
    features_ = join(b, features);
    loss_args_.positional[1] = join(b, labels);
  }

  void run(int64_t chunks) {
    Value losses;
    untracked([&] {
      if (is_tracked_) row_cotangents_ = find_row_cotangents();
      for (int64_t chunk = 0; chunk < chunks; ++chunk) {
        Expr start = floor_div(features_.size(0) * chunk, chunks);
        run_chunk(start, floor_div(features_.size(0) * (chunk + 1), chunks) - start);
      }
      losses = join(b_, losses_);
    });
    if (is_tracked_ && !tally_.is_total()) losses = b_.emit_one(prims::kOverwrite, {row_surrogate(), losses});

    Expr start = 0;
    for (const Op* loss : tally_.losses) {
      define_as(b_, loss->result(), slice(b_, losses, 0, start, loss->result().size(0)));
      start = start + loss->result().size(0);
    }
    for (const OpRef& op : tally_.ops) {
      if (is_tracked_ && tally_.is_total() && op == tally_.ops.back()) return finish_total(*op);
      if (!op->is(kCrossEntropy)) b_.append(op);
    }
  }

 private:
  void untracked(const std::function<void()>& build) {
    for (const OpRef& op : flatten({.ops = b_.collect(build)}).ops) {
      Op constant = *op;
      constant.no_grad = true;
      b_.append(std::move(constant));
    }
  }

  // What each row's loss counts for in the total. The ops are linear, so it does not depend on the losses.
  Value find_row_cotangents() {
    Value ones = full(b_, {features_.size(0)}, 1, loss_args_[0].tensor().dtype(), features_.device());
    if (!tally_.is_total()) return ones;
    Values losses;
    for (const Op* loss : tally_.losses) losses.push_back(loss->result());
    std::vector<OpRef> ops = tally_.ops;
    std::erase_if(ops, [](const OpRef& op) { return op->is(kCrossEntropy); });
    return join(b_, pull_back(b_, ops, losses, full_like(b_, tally_.result(), 1)));
  }

  void run_chunk(const Expr& start, const Expr& length) {
    auto rows_of = [&](const Value& whole) { return slice(b_, whole, 0, start, length); };
    Value x = rows_of(features_);
    Value logits = matmul(b_, x, weight_, projection_.bias, /*is_transposed=*/true);
    Args args = loss_args_;
    args.positional[1] = rows_of(args[1].tensor());
    std::vector<OpRef> ops = b_.collect([&] {
      Value scores = logits;
      for (const Op* op : projection_.activation)
        scores = b_.emit_one(*op->info, op->args.with_tensors([&](const Value&) { return scores; }));
      args.positional[0] = scores;
      losses_.push_back(b_.emit_one(kCrossEntropy, args));
    });
    for (const OpRef& op : ops) b_.append(op);
    if (!is_tracked_) return;

    Value gradient = pull_back(b_, ops, {logits}, rows_of(row_cotangents_))[0];
    if (trains_bias_) {
      Term sum{b_, reduce(b_, prims::kSum, gradient, {0}, false)};
      bias_gradient_ = bias_gradient_ ? (sum + bias_gradient_).value : sum.value;
    }
    feature_gradients_.push_back(matmul(b_, gradient, weight_));
    if (trains_weight_) {
      Value left = transpose(b_, is_weight_transposed() ? x : gradient, 0, 1);
      const Value& right = is_weight_transposed() ? gradient : x;
      weight_gradient_ = matmul(b_, left, right, weight_gradient_);
    }
  }

  bool is_weight_transposed() const { return is_by_columns(weight_); }

  // A surrogate is never computed. It is there for its derivative: that of `x * gradient` is `gradient`.
  Term product(const Value& x, const Value& gradient) { return Term{b_, x}.wide() * Term{b_, gradient}.wide(); }

  // A row that does not count has no gradient, even if its cotangent is infinite.
  Value row_surrogate() {
    Term sums = where(is_counted(b_, loss_args_), product(features_, join(b_, feature_gradients_)).sum({1}), 0);
    return squeeze(b_, sums.to(loss_args_[0].tensor().dtype()), {1});
  }

  void finish_total(Op last) {
    Term sum{b_, full(b_, {1, 1}, 0, math_type(weight_.dtype()), weight_.device())};
    auto add = [&](const Term& terms) { sum.value = sum + terms.sum(all_dims(terms.value.rank())); };
    add(product(features_, join(b_, feature_gradients_)));
    if (trains_weight_) add(product(is_weight_transposed() ? transpose(b_, weight_, 0, 1) : weight_, weight_gradient_));
    if (trains_bias_) add(product(projection_.bias, bias_gradient_));
    Term surrogate = where(is_counted(b_, loss_args_).to(DType::kI64).sum({0}) > 0, sum, 0);

    Value total = std::exchange(last.results[0], b_.new_value(last.result().type()));
    Args both{reshape(b_, surrogate.to(total.dtype()), total.sizes()), last.result()};
    b_.append(std::move(last));
    define_as(b_, total, b_.emit_one(prims::kOverwrite, both));
  }

  Builder& b_;
  const Tally& tally_;
  const Projection& projection_;
  Args loss_args_;
  Value weight_, features_, row_cotangents_;
  bool is_tracked_, trains_weight_, trains_bias_;
  Values losses_, feature_gradients_;
  Value weight_gradient_, bias_gradient_;
};

}  // namespace

Trace chunk_losses(const Trace& trace, const ValueSet& active) {
  ValueMap<Tally> tallies = TallyFinder(trace, active).tallies;
  std::erase_if(tallies, [&](const auto& entry) { return count_chunks(entry.second, active) < 2; });
  std::unordered_set<OpRef> replaced;
  for (const auto& [result, tally] : tallies) replaced.insert(tally.ops.begin(), tally.ops.end());

  Trace chunked = trace.without_ops();
  Builder b(chunked);
  for (const OpRef& op : trace.ops) {
    if (!replaced.contains(op)) {
      b.append(op);
    } else if (auto tally = tallies.find(op->result()); tally != tallies.end()) {
      Chunker(b, tally->second, active).run(count_chunks(tally->second, active));
    }
  }
  return eliminate_dead_code(chunked);
}

}  // namespace fulmen
