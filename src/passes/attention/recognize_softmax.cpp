#include "passes/attention/recognize_softmax.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>

#include "ops/matmul.h"
#include "passes/attention/canonicalize_attention.h"
#include "passes/attention/repeated_heads.h"
#include "passes/attention/softmax_pattern.h"
#include "passes/simplify/dce.h"
#include "passes/simplify/instantiate.h"

namespace fulmen {
namespace {

using ops::Attention;
using Operand = SoftmaxPattern::Operand;

bool has_softmax(const Op& op) {
  return is_softmax(op) || std::ranges::any_of(op.body, [](auto& x) { return has_softmax(*x); });
}

bool is_batched_matmul(const Op& op) {
  return op.is(ops::kMatmul) && op.result().rank() == 3 && op.args[1].tensor().rank() == 3;
}

bool is_of_math_kernel(const Op& op) { return op.line.operation == "scaled_dot_product_attention"; }

bool has_batched_matmul(const Op& op) {
  return is_batched_matmul(op) || std::ranges::any_of(op.body, [](auto& x) { return has_batched_matmul(*x); });
}

void open_down_to_matmuls(const OpRef& op, std::vector<OpRef>& ops) {
  bool is_open =
      op->is(Family::kComposite) && !op->info->derivative && !op->is(ops::kMatmul) && has_batched_matmul(*op);
  if (!is_open) return ops.push_back(op);
  for (const OpRef& inner : op->body) open_down_to_matmuls(inner, ops);
}

class Recognizer {
 public:
  Recognizer(const Trace& trace, const ValueSet& active, const ValueSet& watched, bool takes_math_kernel)
      : live_(eliminate_dead_code(trace)),
        result_(trace.without_ops()),
        b_(result_),
        uses_(live_),
        inliner_(trace, active, watched),
        matcher_(trace, uses_, inliner_),
        repeated_(trace, watched),
        active_(active),
        watched_(watched),
        takes_math_kernel_(takes_math_kernel) {
    ValueMap<const Op*> seconds = find_outputs();
    for (const OpRef& op : trace.ops) {
      for (const Value& result : op->results) places_[result] = {places_.size(), op};
      auto second = op->results.empty() ? seconds.end() : seconds.find(op->result());
      try {
        if (second != seconds.end()) {
          const Op& product = *second->second;
          for (const OpRef& part : b_.at(product).collect([&] { rewrite(op->result(), product); })) b_.append(part);
          continue;
        }
      } catch (const Declined&) {  // NOLINT(bugprone-empty-catch): it stays as it is.
      }
      b_.append(op);
    }
  }

  Trace finish() { return std::move(result_); }

 private:
  // Each batched matmul, under its result once that has been divided into heads and narrowed.
  ValueMap<const Op*> find_outputs() const {
    ValueMap<const Op*> products;
    for (const OpRef& op : live_.ops) {
      if (is_batched_matmul(*op)) products[op->result()] = op.get();
      const Op* step = op->results.size() == 1 ? inliner_.maker(op->result()) : nullptr;
      if (step == nullptr || !(step->is(prims::kReshape) || step->is(prims::kConvert))) continue;
      const Value& before = step->args[0].tensor();
      const Value& after = step->result();
      bool continues = step->is(prims::kReshape) ? keeps_matrices(*step) && after.rank() == 4
                                                 : before.dtype() == DType::kF32 && is_half(after.dtype());
      if (!continues || uses_.count(before) != 1 || !inliner_.has_plain_gradient(after)) continue;
      if (auto product = products.extract(before)) products[after] = product.mapped();
    }
    return products;
  }

  void rewrite(const Value& output, const Op& second) {
    SoftmaxPattern found = matcher_.match(second, output);
    bool is_safe = found.softmax->info->target == "aten::_safe_softmax";
    bool is_math_kernel = is_of_math_kernel(*found.softmax);
    Attention a{.scale = found.scale,
                .is_written_out = !is_safe || is_math_kernel,
                .gives_nan_if_blind = !is_safe,
                .kept_scale = found.kept_scale};
    require((is_half(output.dtype()) || !a.is_written_out) && (takes_math_kernel_ || !is_math_kernel));
    require(a.is_written_out || (!found.sinks && !found.kept));
    Value scores = found.scores;
    std::optional<ElementInliner::Filled> masked = inliner_.as_filled(scores);
    if (!a.is_written_out && masked && masked->number == -HUGE_VAL && masked->otherwise.is_tensor()) {
      a.mask = inliner_.mask_function(masked->condition);
      require(a.mask && scores.sizes() == found.sizes &&
              active_.contains(scores) == active_.contains(masked->otherwise.tensor()));
      scores = masked->otherwise.tensor();
    }
    if (scores != found.scaled || found.bias) {
      a.score = inliner_.score_function(scores, {found.scaled, found.bias, found.sizes});
      require(a.score.has_value());
    }
    append(a, found, output, second);
  }

  // The ops that lead from the operands to the output. Nothing else may need those that follow from the product.
  Trace between(const Values& operands, const Value& product, const Value& output) const {
    Trace slice = b_.scratch_trace();
    ValueSet seen;
    std::ranges::copy_if(operands, std::back_inserter(slice.inputs), [&](auto& x) { return seen.insert(x).second; });
    slice.outputs = {output};
    std::map<size_t, OpRef> ops;
    for (Values pending = {output}; !pending.empty();) {
      Value x = pending.back();
      pending.pop_back();
      if (!seen.insert(x).second) continue;
      auto place = places_.find(x);
      require(place != places_.end() && (x == output || !(active_.contains(x) && watched_.contains(x))));
      const OpRef& op = place->second.second;
      require(!op->is_effectful());
      ops.insert(places_.at(op->result()));
      for (const Value& operand : op->args.tensors()) pending.push_back(operand);
    }
    for (const auto& [place, op] : ops) slice.ops.push_back(op);
    SoleUses within(slice);
    ValueSet square;
    for (const OpRef& op : slice.ops) {
      bool follows = std::ranges::any_of(op->args.tensors(), [&](const Value& x) { return square.contains(x); });
      if (follows || op->result() == product) square.insert(op->results.begin(), op->results.end());
    }
    auto is_private = [&](const Value& x) { return x == output || within.count(x) == uses_.count(x); };
    require(square.contains(output) && std::ranges::all_of(square, is_private));
    return slice;
  }

  Value with_heads(const Operand& operand, const Shape& sizes) {
    const Value& x = operand.value;
    if (!x) return x;
    Shape wanted = {sizes[0], sizes[1], x.size(-2), x.size(-1)};
    require(view_strides(x.type(), wanted).has_value());
    Value heads = ops::reshape(b_, x, wanted);
    return operand.is_transposed ? ops::transpose(b_, heads, 2, 3) : heads;
  }

  void append(Attention a, const SoftmaxPattern& found, const Value& output, const Op& second) {
    const std::array<Operand, 5> given = {found.queries, found.keys, found.values, {found.sinks}, {found.kept}};
    std::array<Value, 5> heads;
    std::ranges::transform(given, heads.begin(), [&](const Operand& x) { return with_heads(x, found.sizes); });
    Values captured = Args{a.score ? Arg(*a.score) : Arg(), a.mask ? Arg(*a.mask) : Arg()}.tensors();
    Values operands = captured;
    for (const Operand& operand : given) {
      if (operand.value) operands.push_back(operand.value);
    }
    Trace slice = between(operands, found.product, output);
    std::tie(a.queries, a.keys, a.values, a.sinks, a.kept) = std::tuple_cat(heads);

    Trace scratch = b_.scratch_trace();
    Rewriter body(scratch);
    auto library = std::make_shared<PytorchAttention>();
    library->kernel = PytorchAttention::kNone;
    library->has_half_scores = is_half(found.product.dtype());
    bool is_captured = std::ranges::count(captured, a.keys) + std::ranges::count(captured, a.values) > 0;
    library->repeats_keys = !is_captured && repeated_.read_originals(a, b_, body, second, active_.contains(output));
    Builder& inside = body.at(second);
    inside.no_grad = false;  // Each op has its own mode.
    auto as_in_body = [&](const Value& x) {
      size_t position = std::ranges::find(given, x, &Operand::value) - given.begin();
      if (position == given.size()) return body.lookup(x);
      const Value& own = body.lookup(heads[position]);
      return ops::reshape(inside, given[position].is_transposed ? ops::transpose(inside, own, 2, 3) : own, x.sizes());
    };
    operands.clear();
    std::ranges::transform(slice.inputs, std::back_inserter(operands), as_in_body);
    std::unordered_map<int, Expr> symbols;
    for (const Expr& symbol : symbols_in(slice)) symbols.emplace(symbol_index(symbol), symbol);
    Value computed = instantiate(inside, slice, operands, symbols)[0];

    Op whole = b_.draft(ops::kAttention, a.args());
    whole.results = {output.rank() == 4 ? output : b_.new_value(ops::kAttention.shape(whole.args)[0])};
    const Value result = whole.result();
    bind(body.at(second), result, ops::reshape(inside, computed, result.sizes()));
    whole.body = body.finish().ops;
    whole.attachment = std::move(library);
    b_.append(std::move(whole));
    if (result != output) bind(b_, output, ops::reshape(b_, result, output.sizes()));
  }

  static void bind(Builder& b, const Value& result, const Value& computed) {
    Op copy = b.draft(prims::kCopy, {computed, result.strides()});
    copy.results = {result};
    b.append(std::move(copy));
  }

  const Trace live_;
  Trace result_;
  Builder b_;
  SoleUses uses_;
  ElementInliner inliner_;
  SoftmaxMatcher matcher_;
  RepeatedHeads repeated_;
  const ValueSet& active_;
  const ValueSet& watched_;
  bool takes_math_kernel_;
  ValueMap<std::pair<size_t, OpRef>> places_;  // Of the ops so far.
};

}  // namespace

bool may_have_softmax_attention(const Trace& trace) {
  auto has_half_result = [](const OpRef& op) { return !op->results.empty() && is_half(op->result().dtype()); };
  auto is_safe = [](const OpRef& op) { return op->info->target == "aten::_safe_softmax"; };
  return std::ranges::any_of(trace.ops, [](const OpRef& op) { return has_batched_matmul(*op); }) &&
         std::ranges::any_of(trace.ops, [](const OpRef& op) { return has_softmax(*op); }) &&
         (std::ranges::any_of(trace.ops, has_half_result) || std::ranges::any_of(trace.ops, is_safe));
}

Trace open_math_kernels(const Trace& trace) {
  Trace result = trace.without_ops();
  for (const OpRef& op : trace.ops) {
    // A call whose dropout an executor has claimed is in parts already.
    bool is_whole = op->info->target == "aten::scaled_dot_product_attention";
    bool is_math_kernel = is_whole ? has_softmax(*op) && is_half(op->result().dtype()) : is_of_math_kernel(*op);
    is_math_kernel ? open_down_to_matmuls(op, result.ops) : result.ops.push_back(op);
  }
  return result;
}

Trace recognize_softmax(const Trace& trace, const ValueSet& active, const ValueSet& watched, bool takes_math_kernel) {
  return Recognizer(trace, active, watched, takes_math_kernel).finish();
}

}  // namespace fulmen
