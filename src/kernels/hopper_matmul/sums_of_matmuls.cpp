#include "kernels/hopper_matmul/sums_of_matmuls.h"

#include <algorithm>
#include <utility>

#include "kernels/hopper_matmul/product.h"
#include "kernels/hopper_matmul/rewriting.h"
#include "kernels/hopper_matmul/tiling.h"
#include "kernels/matmul/library.h"
#include "ops/tensor.h"
#include "passes/simplify/dce.h"
#include "passes/uses.h"

namespace fulmen::kernels {
namespace {

using ops::Matmul;
using ops::Term;

constexpr size_t kMostTerms = 8;
constexpr int64_t kMostShortK = 128;
constexpr int64_t kLeastElements = 1 << 19;
constexpr double kMargin = 0.97;

// In ops. Joining distant matmuls would keep their operands alive in between.
constexpr size_t kFarthestApart = 400;

struct Summand {
  Value value;             // As the sum reads it, but perhaps in another shape or dtype.
  const Op* op = nullptr;  // The matmul, if it is one.
  Matmul matmul;
  Arg factor;

  bool is_float() const { return matmul.a.dtype() == DType::kF32; }
  bool is_short() const { return matmul.k().is_constant() && matmul.k().value() <= kMostShortK; }
};
using Summands = std::vector<Summand>;

// Whether each operand is contiguous along K.
using Layout = std::pair<bool, bool>;

std::optional<Layout> layout_of(const Matmul& matmul) {
  Shape sizes = {matmul.m(), matmul.k()};
  std::optional<Shape> strides = view_strides(matmul.a.type(), sizes);
  if (!strides || !suits_tma(sizes, *strides) || !suits_tma(matmul.b.sizes(), matmul.b.strides())) return std::nullopt;
  return Layout((*strides)[1] == 1, matmul.b.strides()[matmul.is_transposed ? 1 : 0] == 1);
}

class Joiner {
 public:
  Joiner(const Trace& trace, const Gpu& gpu)
      : trace_(trace), gpu_(gpu), uses_(trace), result_(trace.without_ops()), b_(result_) {
    size_t writes = 0;
    for (const OpRef& op : trace.ops) places_[op.get()] = {places_.size(), writes += op->has(kWrites) ? 1 : 0};
  }

  Trace run() {
    std::unordered_map<const Op*, std::vector<OpRef>> replacements;
    for (auto op = trace_.ops.rbegin(); op != trace_.ops.rend(); ++op) {
      if (std::vector<OpRef> ops = b_.at(**op).collect([&] { open_cat(**op); }); !ops.empty())
        replacements[op->get()] = std::move(ops);
      bool rounds = (*op)->is(prims::kConvert) && is_half((*op)->result().dtype());
      if (taken_.contains(op->get()) || (!(*op)->is(prims::kAdd) && !rounds)) continue;
      if (std::vector<OpRef> ops = b_.at(**op).collect([&] { join(**op); }); !ops.empty())
        replacements[op->get()] = std::move(ops);
    }
    if (replacements.empty()) return trace_;
    for (const OpRef& op : trace_.ops) {
      auto found = replacements.find(op.get());
      for (const OpRef& each : found != replacements.end() ? found->second : std::vector{op}) b_.append(each);
    }
    return eliminate_dead_code(result_);
  }

 private:
  struct Place {
    size_t position, writes_so_far;
  };

  std::optional<Summand> as_summand(const Value& value, const Op& root, bool is_rounded) const {
    Summand summand{value, uses_.private_source(value)};
    if (summand.op != nullptr && summand.op->is(prims::kMul) && summand.op->args[1].is_number()) {
      summand.factor = summand.op->args[1];
      summand.op = uses_.private_source(summand.op->args[0].tensor());
    }
    std::optional<Matmul> matmul = summand.op != nullptr ? ops::as_plain_matmul(*summand.op) : std::nullopt;
    if (!matmul || !value.device().is_cuda() || !is_fixed_side(matmul->n()) ||
        matmul->n().value() % ops::kHalfAlignment != 0)
      return std::nullopt;
    summand.matmul = *matmul;
    auto [position, writes] = places_.at(summand.op);
    if (places_.at(&root).position - position > kFarthestApart || places_.at(&root).writes_so_far != writes)
      return std::nullopt;
    if (guess(matmul->m()) < kLeastLargeM || guess(value.numel()) < kLeastElements) return std::nullopt;
    bool fits = false;
    if (summand.is_float()) {
      fits = is_rounded && summand.is_short() && !matmul->bias && matmul->k() != 0;
    } else if (is_half(matmul->a.dtype()) && layout_of(*matmul)) {
      bool can_scale = summand.is_short() && !matmul->bias && matmul->a.dtype() == DType::kBF16;
      fits = (summand.factor.is_none() || can_scale) &&
             (!matmul->bias || (matmul->bias.sizes() == Shape{matmul->n()} && is_contiguous(matmul->bias.type())));
    }
    return fits ? std::optional(summand) : std::nullopt;
  }

  // Lists what `op` adds up, as deep as there are matmuls. Ops on the way to those go into `inner`.
  bool expand(const Op& op, const Op& root, bool is_rounded, Summands& summands, std::vector<const Op*>& inner) const {
    Values operands = op.args.tensors();
    bool is_sum = op.is(prims::kAdd) && operands.size() == 2;
    bool is_cast =
        op.is(prims::kConvert) && is_floating(operands[0].dtype()) && math_type(operands[0].dtype()) == DType::kF32;
    if ((!is_sum && !is_cast && !op.is(prims::kReshape)) || math_type(op.result().dtype()) != DType::kF32) return false;
    if (places_.at(&root).position - places_.at(&op).position > kFarthestApart) return false;
    is_rounded |= op.result().dtype() == DType::kBF16;
    Summands own;
    bool has_matmul = false;
    for (const Value& operand : operands) {
      const Op* maker = uses_.private_producer(operand);
      std::optional<Summand> summand = as_summand(operand, root, is_rounded);
      bool is_open = !summand && maker != nullptr && expand(*maker, root, is_rounded, own, inner);
      if (!is_open) own.push_back(summand.value_or(Summand{operand}));
      has_matmul |= is_open || summand;
    }
    if (!has_matmul) return false;
    summands.insert(summands.end(), own.begin(), own.end());
    inner.push_back(&op);
    return true;
  }

  // Moves those that suit the first with a long K out of `summands`.
  static Summands take_terms(Summands& summands) {
    auto rank = [](const Summand& each) {
      return each.op == nullptr ? 3 : each.is_float() ? 2 : each.is_short() ? 1 : 0;
    };
    std::ranges::stable_sort(summands, {}, rank);
    Summands terms;
    std::erase_if(summands, [&](const Summand& each) {
      if (each.op == nullptr || terms.size() == kMostTerms) return false;
      const Summand& first = terms.empty() ? each : terms[0];
      bool has_second_bias =
          each.matmul.bias && std::ranges::any_of(terms, [](const Summand& term) { return bool{term.matmul.bias}; });
      bool is_alike = each.is_float() ? first.matmul.a.dtype() != DType::kF16
                                      : first.matmul.a.dtype() == each.matmul.a.dtype() &&
                                            layout_of(first.matmul) == layout_of(each.matmul);
      if (!is_alike || has_second_bias || each.matmul.n() != first.matmul.n()) return false;
      terms.push_back(each);
      return true;
    });
    return terms;
  }

  bool gains(const Summands& terms) const {
    if (std::ranges::any_of(terms, &Summand::is_float)) return true;
    int64_t m = guess(terms[0].matmul.m());
    int64_t n = terms[0].matmul.n().value();
    int64_t k = 0;
    double apart = static_cast<double>((std::ssize(terms) - 1) * m * n * 2) / gpu_.bandwidth;
    for (const Summand& term : terms) {
      k += divide_up(guess(term.matmul.k()), kPanelSide) * kPanelSide;
      apart += library_time(*term.op, gpu_);
    }
    return terms.size() > 1 && hopper_time(m, n, k, 0, gpu_) < apart * kMargin;
  }

  // Of the four products of two pieces each, the one of the smaller pieces is too small to matter.
  std::pair<Value, Value> in_pieces(const Value& left, const Value& right, Layout layout) {
    return {bfloat16_pieces(b_, left, {0, 0, 1}, 1, layout.first ? 1 : 0),
            bfloat16_pieces(b_, right, {0, 1, 0}, 0, layout.second ? 0 : 1)};
  }

  Value multiply(const Summands& terms, DType dtype) {
    const Matmul& first = terms[0].matmul;
    Layout layout = terms[0].is_float() ? Layout(true, first.is_transposed) : layout_of(first).value();
    Values lefts;
    Values rights;
    Value bias;
    for (const Summand& term : terms) {
      Value left = term.matmul.a_matrix(b_);
      Value right = term.matmul.b_matrix(b_);
      if (!term.factor.is_none()) right = Term{b_, right} * term.factor;
      if (term.is_float()) std::tie(left, right) = in_pieces(left, right, layout);
      lefts.push_back(left);
      rights.push_back(right);
      if (term.matmul.bias) bias = term.matmul.bias;
    }
    return b_.emit_one(ops::kSumOfMatmuls, {lefts, rights, bias, dtype == lefts[0].dtype() ? dtype : DType::kF32});
  }

  // A float32 matmul that is multiplied by a mask before it is rounded, as after dropout, is rounded first instead.
  void round_early(const Op& cast) {
    std::vector<const Op*> products;
    Value value = cast.args[0].tensor();
    for (const Op* maker = nullptr;
         (maker = uses_.private_source(value)) != nullptr && maker->is(prims::kMul) && maker->args[0].is_tensor();
         value = maker->args[0].tensor()) {
      products.push_back(maker);
    }
    std::optional<Summand> summand = as_summand(value, cast, true);
    if (!summand || !summand->is_float()) return;
    Value scaled = Term{b_, multiply({*summand}, DType::kBF16)}.wide();
    for (auto product = products.rbegin(); product != products.rend(); ++product)
      scaled = Term{b_, ops::reshape(b_, scaled, (*product)->result().sizes())} * (*product)->args[1];
    give_result(b_, cast.result(), ops::convert(b_, scaled, DType::kBF16));
  }

  // Each part of a `cat` along K is a term, and need not be copied.
  void open_cat(const Op& op) {
    std::optional<Summand> whole =
        op.is(ops::kMatmul) && !taken_.contains(&op) ? as_summand(op.result(), op, false) : std::nullopt;
    const Op* cat = whole ? uses_.private_producer(whole->matmul.a) : nullptr;
    if (cat == nullptr || !cat->is(prims::kCat) || cat->args[1].integer() != cat->result().rank() - 1) return;
    const Matmul& matmul = whole->matmul;
    Values lefts = cat->args[0].tensors();
    auto is_readable = [&](const Value& part) {
      return part.size(-1).is_constant() && part.size(-1).value() % kPanelSide == 0 && part.size(-1) != 0 &&
             is_contiguous(part.type());
    };
    double copying = 4 * static_cast<double>(guess(matmul.a.numel())) / gpu_.bandwidth;
    if (lefts.size() > kMostTerms || !std::ranges::all_of(lefts, is_readable) ||
        places_.at(cat).writes_so_far != places_.at(&op).writes_so_far ||
        hopper_time(guess(matmul.m()), guess(matmul.n()), guess(matmul.k()), 0, gpu_) >
            library_time(op, gpu_) + copying) {
      return;
    }
    Values rights;
    Expr start = 0;
    for (Value& left : lefts) {
      left = ops::reshape(b_, left, {matmul.m(), left.size(-1)});
      rights.push_back(
          ops::slice(b_, matmul.b_matrix(b_), 0, std::exchange(start, start + left.size(1)), left.size(1)));
    }
    give_result(b_, op.result(), b_.emit_one(ops::kSumOfMatmuls, {lefts, rights, matmul.bias, op.result().dtype()}));
  }

  void join(const Op& root) {
    Summands others;
    std::vector<const Op*> inner;
    const Value& result = root.result();
    if (!expand(root, root, false, others, inner)) {
      if (root.is(prims::kConvert) && result.dtype() == DType::kBF16) round_early(root);
      return;
    }
    Summands terms = take_terms(others);
    if (!gains(terms)) return;
    taken_.insert(inner.begin(), inner.end());
    for (const Summand& term : terms) taken_.insert(term.op);
    Term total = Term{b_, ops::reshape(b_, multiply(terms, result.dtype()), result.sizes())}.wide();
    for (const Summand& other : others)
      total.value = total + total.of(ops::reshape(b_, other.value, result.sizes())).wide();
    give_result(b_, result, total.to(result.dtype()));
  }

  const Trace& trace_;
  const Gpu& gpu_;
  SoleUses uses_;
  std::unordered_map<const Op*, Place> places_;
  std::unordered_set<const Op*> taken_;
  Trace result_;
  Builder b_;
};

}  // namespace

Trace join_sums_of_matmuls(const Trace& trace, const Options& options) {
  return has_hopper_matmul(trace, options) ? Joiner(trace, options.target.gpu).run() : trace;
}

}  // namespace fulmen::kernels
