#include "passes/attention/recognize_softmax.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "ops/matmul.h"
#include "passes/attention/canonicalize_attention.h"
#include "passes/attention/inline_elements.h"
#include "passes/attention/repeated_heads.h"
#include "passes/simplify/dce.h"
#include "passes/simplify/instantiate.h"
#include "passes/uses.h"

namespace fulmen {
namespace {

using ops::Attention;
using enum Attention::Dim;

// Where a program has `scaled_dot_product_attention` take this route, it has chosen so.
bool is_safe_softmax(const Op& op) {
  return op.info->target == "aten::_safe_softmax" && op.line.operation != "scaled_dot_product_attention" &&
         op.result().rank() == 4 && (op.args[1] == Arg(-1) || op.args[1] == Arg(3)) &&
         op.result().dtype() == op.args[0].tensor().dtype();
}

class Recognizer {
 public:
  Recognizer(const Trace& trace, const ValueSet& active, const ValueSet& watched)
      : result_(trace.without_ops()),
        b_(result_),
        uses_(eliminate_dead_code(trace)),
        inliner_(trace, active),
        repeated_(trace, watched),
        active_(active),
        watched_(watched) {
    for (const OpRef& op : trace.ops) {
      for (const Value& result : op->results) places_[result] = {places_.size(), op};
      const Op* product = product_behind(*op);
      try {
        if (product != nullptr) {
          for (const OpRef& part : b_.at(*product).collect([&] { rewrite(op->result(), *product); })) b_.append(part);
          continue;
        }
      } catch (const Declined&) {  // NOLINT(bugprone-empty-catch): it stays as it is.
      }
      b_.append(op);
    }
  }

  Trace finish() { return std::move(result_); }

 private:
  // The batched matmul whose batch this op divides into batch and heads.
  const Op* product_behind(const Op& op) const {
    if (!op.is(prims::kReshape) || op.result().rank() != 4) return nullptr;
    const Op* product = uses_.private_producer(op.args[0].tensor());
    std::optional<ops::Matmul> matmul = product != nullptr ? ops::as_matmul(*product) : std::nullopt;
    bool fits = matmul && matmul->is_ordinary && matmul->is_batched() && !matmul->bias && !matmul->is_transposed &&
                op.result().size(2) == product->result().size(1) && op.result().size(3) == product->result().size(2);
    return fits ? product : nullptr;
  }

  // The operand of `x`'s maker, if that is such an op. Otherwise `x`.
  Value through(const Value& x, const OpInfo& info) const {
    const Op* op = inliner_.maker(x);
    bool passes = op != nullptr && op->is(info) && active_.contains(x) == active_.contains(op->args[0].tensor());
    return passes ? op->args[0].tensor() : x;
  }

  // The [batch, heads, ...] behind an operand of a matmul, which copies it if the two cannot be merged.
  Value with_heads(const Value& operand, const Value& like) const {
    Value x = through(operand, prims::kReshape);
    require(x.sizes() == Shape{like.size(kBatch), like.size(kHeads), operand.size(1), operand.size(2)});
    Value original = through(x, prims::kCopy);
    if (original.strides()[2] == 1 || original.strides()[3] == 1) x = original;
    // A broadcast that changes nothing.
    original = through(x, prims::kPermute);
    return original != x && inliner_.maker(x)->args[1].dims() == all_dims(4) ? original : x;
  }

  Value narrowed(const Value& x, DType dtype) const {
    Value narrow = x.dtype() == dtype ? x : through(x, prims::kConvert);
    require(narrow.dtype() == dtype && x.dtype() == math_type(dtype));
    return narrow;
  }

  struct Scores {
    Value product, scaled;
    double scale = 1;
  };

  // The product of queries and keys, among the values from which `x` follows element by element.
  Scores find_scores(const Value& x, const Shape& sizes, ValueSet& seen) const {
    const Op* op = inliner_.maker(x);
    if (op == nullptr || op->is(Family::kLibrary) || x.numel() != product(sizes) || !seen.insert(x).second) return {};
    if (x.sizes() == sizes && product_behind(*op) != nullptr) return {x, x};
    for (const Value& operand : op->args.tensors()) {
      Scores found = find_scores(operand, sizes, seen);
      bool scales =
          operand == found.product && op->is(prims::kMul) && op->args[1].is<double>() && through(x, prims::kMul) != x;
      if (found.product) return scales ? Scores{operand, x, op->args[1].number()} : found;
    }
    return {};
  }

  void rewrite(const Value& output, const Op& second) {
    Attention a;
    a.values = with_heads(second.args[1].tensor(), output);
    DType dtype = a.values.dtype();
    Value weights = with_heads(second.args[0].tensor(), output);
    const Op* softmax = uses_.private_producer(is_half(dtype) ? through(weights, prims::kConvert) : weights);
    require(softmax != nullptr && is_safe_softmax(*softmax) && softmax->result().dtype() == math_type(dtype));

    Value changed = softmax->args[0].tensor();
    require(uses_.count(changed) == 1 && active_.contains(changed) == active_.contains(weights));
    std::optional<ElementInliner::Filled> masked = inliner_.as_filled(changed);
    if (masked && std::isinf(masked->number) && masked->number < 0 && masked->otherwise.is_tensor()) {
      a.mask = inliner_.mask_function(masked->condition);
      require(a.mask && active_.contains(changed) == active_.contains(masked->otherwise.tensor()));
      changed = masked->otherwise.tensor();
    }
    ValueSet seen;
    Scores scores = find_scores(changed, weights.sizes(), seen);
    require(scores.product && uses_.count(scores.product) == 1);
    a.scale = scores.scale;
    if (changed != scores.scaled) {
      a.score = inliner_.score_function(changed, scores.scaled);
      require(a.score.has_value());
    }

    const Op& first = *product_behind(*inliner_.maker(scores.product));
    a.queries = narrowed(with_heads(first.args[0].tensor(), output), dtype);
    Value columns = with_heads(first.args[1].tensor(), output);
    Value rows = through(columns, prims::kPermute);
    require(rows != columns && inliner_.maker(columns)->args[1].dims() == Dims{0, 1, 3, 2});
    a.keys = narrowed(rows, dtype);
    append(a, output, second);
  }

  // The ops that lead from the operands to the output.
  Trace between(const Values& operands, const Value& output) const {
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
      require(!op->is_effectful() && op->results.size() == 1);
      ops.insert(place->second);
      for (const Value& operand : op->args.tensors()) pending.push_back(operand);
    }
    for (const auto& [place, op] : ops) slice.ops.push_back(op);
    return slice;
  }

  void append(Attention a, const Value& output, const Op& second) {
    Trace slice = between(a.args().tensors(), output);
    std::unordered_map<int, Expr> symbols;
    for (const Expr& symbol : symbols_in(slice)) symbols.emplace(symbol_index(symbol), symbol);

    Trace scratch = b_.scratch_trace();
    Rewriter body(scratch);
    auto library = std::make_shared<PytorchAttention>();
    library->kernel = PytorchAttention::kNone;
    Values read = a.args().tensors();
    bool is_captured =
        std::count(read.begin() + 3, read.end(), a.keys) + std::count(read.begin() + 3, read.end(), a.values) > 0;
    library->repeats_keys = !is_captured && repeated_.read_originals(a, b_, body, second, active_.contains(output));
    Values operands;
    for (const Value& x : slice.inputs) operands.push_back(body.lookup(x));
    Builder& inside = body.at(second);
    inside.no_grad = false;  // Each op has its own mode.
    Value computed = instantiate(inside, slice, operands, symbols)[0];
    Op copy = body.at(second).draft(prims::kCopy, {computed, output.strides()});
    copy.results = {output};
    inside.append(std::move(copy));

    Op whole = b_.draft(ops::kAttention, a.args());
    whole.results = {output};
    whole.body = body.finish().ops;
    whole.attachment = std::move(library);
    b_.append(std::move(whole));
  }

  Trace result_;
  Builder b_;
  SoleUses uses_;
  ElementInliner inliner_;
  RepeatedHeads repeated_;
  const ValueSet& active_;
  const ValueSet& watched_;
  ValueMap<std::pair<size_t, OpRef>> places_;  // Of the ops so far.
};

}  // namespace

bool may_have_softmax_attention(const Trace& trace) {
  return std::ranges::any_of(trace.ops, [](const OpRef& op) { return is_safe_softmax(*op); });
}

Trace recognize_softmax(const Trace& trace, const ValueSet& active, const ValueSet& watched) {
  return Recognizer(trace, active, watched).finish();
}

}  // namespace fulmen
