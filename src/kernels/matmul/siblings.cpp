#include "kernels/matmul/siblings.h"

#include <algorithm>
#include <map>

#include "ops/matmul.h"
#include "ops/tensor.h"
#include "passes/aliases.h"
#include "passes/simplify/dce.h"
#include "passes/uses.h"

namespace fulmen::kernels {
namespace {

using namespace ops;

constexpr int64_t kWidestNarrow = 256;

// Costs are in elements moved.
constexpr int64_t kLaunch = 4 << 20;
constexpr int64_t kLeastSharedElements = 4 << 20;
constexpr int64_t kLeastSharedSide = 512;

// In ops. Merging distant matmuls would keep their operands or results alive in between.
constexpr size_t kFarthestApart = 300;

enum class Shared : uint8_t { kLeft, kRight, kResult };

struct Sibling {
  size_t position;
  Matmul matmul;
  Value result;  // For a term of a sum, as the sum reads it.

  // The size along which it is joined to the others.
  int64_t width(Shared shared) const {
    return (shared == Shared::kLeft ? matmul.n() : shared == Shared::kRight ? matmul.m() : matmul.k()).value();
  }
};
using Siblings = std::vector<Sibling>;

int64_t elements(const Value& value) { return value.numel().value(); }

// Other matmuls with one right factor apply a layer twice, often to its own result.
bool is_weight_gradient(const Matmul& matmul) {
  return !matmul.is_transposed && !matmul.bias && is_by_columns(matmul.a);
}

class Merger {
 public:
  explicit Merger(const Trace& trace)
      : trace_(trace), uses_(trace), aliases_(trace), in_memory_(needed_in_memory(trace, aliases_)), b_(scratch_) {
    for (size_t position = 0; position < trace.ops.size(); ++position) positions_[trace.ops[position].get()] = position;
  }

  // The ops that stand for some of the trace's. They may come after their first use.
  std::map<size_t, std::vector<OpRef>> find_replacements() {
    for (size_t position = trace_.ops.size(); position-- > 0;) merge_terms(position);
    for (Shared shared : {Shared::kLeft, Shared::kRight}) {
      for (const Siblings& family : families(shared)) merge_family(family, shared);
    }
    return std::move(replacements_);
  }

 private:
  std::optional<Sibling> as_sibling(const Op* op) const {
    std::optional<Matmul> matmul = op != nullptr ? as_plain_matmul(*op) : std::nullopt;
    if (!matmul || !is_half_on_gpu(op->result())) return std::nullopt;
    auto is_regular = [](const Expr& size) {
      return size.is_constant() && size != 0 && size.value() % kHalfAlignment == 0;
    };
    if (!std::ranges::all_of(Shape{matmul->m(), matmul->n(), matmul->k()}, is_regular)) return std::nullopt;
    if (matmul->bias && matmul->bias.sizes() != Shape{matmul->n()}) return std::nullopt;
    size_t position = positions_.at(op);
    return replacements_.contains(position) ? std::nullopt : std::optional(Sibling{position, *matmul, op->result()});
  }

  std::vector<Siblings> families(Shared shared) const {
    std::vector<Siblings> found;
    ValueMap<size_t> latest;
    for (const OpRef& op : trace_.ops) {
      std::optional<Sibling> sibling = as_sibling(op.get());
      if (!sibling || (shared == Shared::kRight && !is_weight_gradient(sibling->matmul))) continue;
      auto [entry, is_new] =
          latest.emplace(shared == Shared::kLeft ? sibling->matmul.a : sibling->matmul.b, found.size());
      if (is_new || sibling->position - found[entry->second][0].position > kFarthestApart) {
        entry->second = found.size();
        found.emplace_back();
      }
      const Matmul& first = found[entry->second].empty() ? sibling->matmul : found[entry->second][0].matmul;
      if (first.is_transposed == sibling->matmul.is_transposed && !first.bias == !sibling->matmul.bias)
        found[entry->second].push_back(*sibling);
    }
    return found;
  }

  // What joining copies of it. A kernel that computes an operand can write it straight into its place.
  int64_t copying_cost(const Sibling& sibling, Shared shared) const {
    auto joining = [&](const Value& operand) {
      const Op* maker = uses_.producer(aliases_.root(operand));
      return maker == nullptr || maker->is(Family::kLibrary) ? 2 * elements(operand) : elements(operand) / 2;
    };
    bool is_copied_out = shared != Shared::kResult && in_memory_.contains(sibling.result);
    return (shared != Shared::kLeft ? joining(sibling.matmul.a) : 0) +
           (shared != Shared::kRight ? joining(sibling.matmul.b) : 0) +
           (is_copied_out ? 2 * elements(sibling.result) : 0);
  }

  // Those worth merging, in the order of the trace. Empty if there are none.
  Siblings choose(Siblings siblings, Shared shared) const {
    if (siblings.size() < 2) return {};
    const Matmul& any = siblings[0].matmul;
    int64_t height = (shared == Shared::kRight ? any.n() : any.m()).value();
    int64_t length = (shared == Shared::kResult ? any.n() : any.k()).value();
    if (std::min(height, length) < kLeastSharedSide || height * length < kLeastSharedElements) return {};
    int64_t saving = (shared == Shared::kResult ? 2 : 1) * height * length + kLaunch;
    std::ranges::stable_sort(siblings, {}, [&](const Sibling& sibling) { return sibling.width(shared); });
    Siblings chosen;
    int64_t gain = -saving - (any.bias || shared == Shared::kResult ? 2 : 1) * kLaunch;
    for (const Sibling& sibling : siblings) {
      int64_t cost = copying_cost(sibling, shared);
      if (cost >= saving) continue;
      chosen.push_back(sibling);
      gain += saving - cost;
      if (sibling.width(shared) > kWidestNarrow) break;
    }
    std::ranges::sort(chosen, {}, &Sibling::position);
    return gain > kLaunch ? chosen : Siblings();
  }

  bool can_wait(const Siblings& siblings, size_t end) const {
    auto between = std::span(trace_.ops).subspan(siblings[0].position, end - siblings[0].position);
    return between.size() <= kFarthestApart && std::ranges::none_of(between, &Op::is_effectful);
  }

  // Transposed matrices are joined as they are stored, which lets a weight's and an input's gradient share the work.
  Value join(Values parts, int dim) {
    auto is_transposed = [&](const Value& part) {
      const Op* maker = uses_.producer(part);
      return maker != nullptr && maker->is(prims::kPermute) && maker->args[1].dims() == Dims{1, 0};
    };
    if (std::ranges::all_of(parts, is_transposed)) {
      for (Value& part : parts) part = uses_.producer(part)->args[0].tensor();
      return transpose(b_, join(parts, 1 - dim), 0, 1);
    }
    auto [entry, is_new] = joined_.try_emplace(parts[0]);
    Args args{parts, dim};
    if (!is_new && entry->second.first == args) return entry->second.second;
    entry->second = {args, b_.emit_one(prims::kCat, args)};
    return entry->second.second;
  }

  Value multiply(const Siblings& siblings, Shared shared) {
    const Matmul& first = siblings[0].matmul;
    Values lefts;
    Values rights;
    Values biases;
    for (const auto& [position, matmul, result] : siblings) {
      lefts.push_back(matmul.a_matrix(b_));
      rights.push_back(matmul.b);
      biases.push_back(matmul.bias);
    }
    Value left = shared == Shared::kLeft ? lefts[0] : join(lefts, shared == Shared::kRight ? 0 : 1);
    Value right =
        shared == Shared::kRight ? rights[0] : join(rights, (shared == Shared::kLeft) == first.is_transposed ? 0 : 1);
    if (first.is_transposed) right = transpose(b_, right, 0, 1);
    return ops::matmul(b_, left, right, first.bias ? join(biases, 0) : Value());
  }

  // The copy costs nothing if only kernels read it.
  void define(const Value& result, const Value& source) {
    Op copy = b_.draft(prims::kCopy, {reshape(b_, source, result.sizes()), result.strides()});
    copy.results = {result};
    b_.append(std::move(copy));
  }

  void merge_family(const Siblings& family, Shared shared) {
    Siblings siblings = choose(family, shared);
    if (siblings.empty() || !can_wait(siblings, siblings.back().position)) return;
    for (const Sibling& sibling : siblings) replacements_[sibling.position] = {};
    replacements_[siblings.back().position] = b_.at(*trace_.ops[siblings.back().position]).collect([&] {
      Value whole = multiply(siblings, shared);
      int64_t start = 0;
      for (const Sibling& sibling : siblings) {
        define(sibling.result, slice(b_, whole, shared == Shared::kLeft ? 1 : 0, start, sibling.width(shared)));
        start += sibling.width(shared);
      }
    });
  }

  static bool is_sum(const Op* op) { return op != nullptr && op->is(prims::kAdd) && op->args.tensors().size() == 2; }

  Values terms_of(const Op& sum) {
    Values terms;
    for (Values pending = sum.args.tensors(); !pending.empty();) {
      Value term = pending.back();
      pending.pop_back();
      const Op* maker = uses_.private_producer(term);
      if (is_sum(maker)) {
        inner_sums_.insert(term);
        std::ranges::copy(maker->args.tensors(), std::back_inserter(pending));
      } else {
        terms.push_back(term);
      }
    }
    std::ranges::reverse(terms);
    return terms;
  }

  void merge_terms(size_t position) {
    const Op& sum = *trace_.ops[position];
    if (!is_sum(&sum) || inner_sums_.contains(sum.result())) return;
    Values terms = terms_of(sum);
    Siblings siblings;
    for (const Value& term : terms) {
      std::optional<Sibling> sibling = as_sibling(uses_.private_source(term));
      if (!sibling || sibling->matmul.bias) continue;
      const Matmul& first = siblings.empty() ? sibling->matmul : siblings[0].matmul;
      if (first.is_transposed == sibling->matmul.is_transposed && first.m() == sibling->matmul.m())
        siblings.push_back({sibling->position, sibling->matmul, term});
    }
    siblings = choose(siblings, Shared::kResult);
    if (siblings.empty() || !can_wait(siblings, position)) return;
    for (const Sibling& sibling : siblings) {
      replacements_[sibling.position] = {trace_.ops[sibling.position]};  // It dies, and must not join a family.
      std::erase(terms, sibling.result);
    }
    replacements_[position] = b_.at(sum).collect([&] {
      Term total{b_, reshape(b_, multiply(siblings, Shared::kResult), sum.result().sizes())};
      for (const Value& term : terms) total.value = total + term;
      define(sum.result(), total);
    });
  }

  const Trace& trace_;
  SoleUses uses_;
  Aliases aliases_;
  ValueSet in_memory_, inner_sums_;
  std::unordered_map<const Op*, size_t> positions_;
  Trace scratch_ = trace_.without_ops();
  Builder b_;
  ValueMap<std::pair<Args, Value>> joined_;  // By the first part.
  std::map<size_t, std::vector<OpRef>> replacements_;
};

// Puts off each op until its operands exist. None if one matmul needs another that it was merged with, or if an op
// would pass one that has effects.
std::optional<Trace> in_order_of_need(const Trace& source, const std::vector<OpRef>& ops) {
  Trace trace = source.without_ops();
  ValueSet defined(source.inputs.begin(), source.inputs.end());
  ValueMap<std::vector<OpRef>> waiting;
  std::function<void(const OpRef&)> offer = [&](const OpRef& op) {
    for (const Value& operand : op->args.tensors()) {
      if (!defined.contains(operand)) return waiting[operand].push_back(op);
    }
    trace.ops.push_back(op);
    defined.insert(op->results.begin(), op->results.end());
    for (const Value& result : op->results) {
      if (auto woken = waiting.extract(result)) std::ranges::for_each(woken.mapped(), offer);
    }
  };
  for (const OpRef& op : ops) {
    if (op->is_effectful() && !waiting.empty()) return std::nullopt;
    offer(op);
  }
  return waiting.empty() ? std::optional(trace) : std::nullopt;
}

}  // namespace

Trace merge_sibling_matmuls(const Trace& flat) {
  std::map<size_t, std::vector<OpRef>> replacements = Merger(flat).find_replacements();
  if (replacements.empty()) return flat;
  std::vector<OpRef> ops;
  for (size_t position = 0; position < flat.ops.size(); ++position) {
    auto found = replacements.find(position);
    std::ranges::copy(found != replacements.end() ? found->second : std::vector{flat.ops[position]},
                      std::back_inserter(ops));
  }
  std::optional<Trace> merged = in_order_of_need(flat, ops);
  return merged ? eliminate_dead_code(*merged) : flat;
}

}  // namespace fulmen::kernels
