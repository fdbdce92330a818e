#include "passes/losses/recognize_losses.h"

#include <algorithm>

#include "ops/cross_entropy.h"
#include "ops/known.h"
#include "passes/simplify/dce.h"
#include "passes/simplify/flatten.h"
#include "passes/uses.h"

namespace fulmen {
namespace {

using namespace ops;

bool contains(const std::vector<OpRef>& ops, const OpInfo& wanted, const std::function<bool(Device)>& is_fused) {
  return std::ranges::any_of(ops, [&](const OpRef& op) {
    return op->is(wanted) ? is_fused(op->result().device()) : contains(op->body, wanted, is_fused);
  });
}

bool is_exact_copy(const Op& op) {
  return op.is(prims::kCopy) ||
         (op.is(prims::kConvert) && op.result().dtype() == math_type(op.args[0].tensor().dtype()));
}

// The log-softmax over the last dimension that these scores are, if nothing else uses it.
const Op* log_softmax_behind(Value scores, const SoleUses& uses) {
  while (const Op* op = uses.private_producer(scores)) {
    if (op->args.tensors().empty()) break;
    const Value source = op->args.tensors()[0];
    if (source.rank() == 0 || source.size(-1) != scores.size(-1)) break;
    if (op->is(aten("_log_softmax")))
      return op->args[1] == Arg(-1) || op->args[1] == Arg(source.rank() - 1) ? op : nullptr;
    if (!is_exact_copy(*op) && !op->is(prims::kReshape)) break;
    scores = source;
  }
  return nullptr;
}

// Looks through copies and widening casts, as far as they pass on the gradient.
const Op* origin_of(const Value& value, const SoleUses& uses, bool no_grad, bool through_rounding = false) {
  const Op* op = uses.private_producer(value);
  if (op == nullptr || op->no_grad != no_grad) return nullptr;
  bool rounds = through_rounding && op->is(prims::kConvert) && is_floating(op->result().dtype());
  return is_exact_copy(*op) || rounds ? origin_of(op->args[0].tensor(), uses, no_grad, through_rounding) : op;
}

// The tensor whose first rows these ops slice, one after another, if they do.
Value sliced_tensor(const std::vector<const Op*>& slices) {
  Expr start = 0;
  for (const Op* op : slices) {
    if (op == nullptr || !op->is(prims::kSlice) || op->args != Args{slices[0]->args[0], 0, start, op->args[3], 1})
      return {};
    start = start + op->result().size(0);
  }
  return slices[0]->args[0].tensor();
}

// Replaces a `cat` of the losses of consecutive rows of one matrix.
bool emit_joined_loss(Builder& b, const Op& join, const SoleUses& uses) {
  std::vector<const Op*> logit_slices;
  std::vector<const Op*> label_slices;
  Args args;
  for (const Value& part : join.args[0].tensors()) {
    const Op* loss = origin_of(part, uses, join.no_grad, true);
    if (loss == nullptr || !loss->is(kCrossEntropy)) return false;
    if (logit_slices.empty()) args = loss->args;
    if (!std::equal(args.positional.begin() + 2, args.positional.end(), loss->args.positional.begin() + 2))
      return false;
    logit_slices.push_back(origin_of(loss->args[0].tensor(), uses, join.no_grad));
    label_slices.push_back(uses.producer(loss->args[1].tensor()));
  }
  Value logits = sliced_tensor(logit_slices);
  Value labels = sliced_tensor(label_slices);
  if (!logits || !labels) return false;
  args.positional[0] = own_logits(b, slice(b, logits, 0, 0, join.result().size(0)));
  args.positional[1] = slice(b, labels, 0, 0, join.result().size(0));
  define_as(b, join.result(), convert(b, b.emit_one(kCrossEntropy, args), join.result().dtype()));
  return true;
}

// `replace` appends what stands for an op, or returns false to keep it.
Trace replace_ops(const Trace& trace, const std::function<bool(Builder&, const Op&, const SoleUses&)>& replace) {
  SoleUses uses(trace);
  Trace result = trace.without_ops();
  Builder b(result);
  for (const OpRef& op : trace.ops) {
    if (!replace(b.at(*op), *op, uses)) b.append(op);
  }
  return eliminate_dead_code(result);
}

}  // namespace

bool may_have_cross_entropy(const Trace& trace, const std::function<bool(Device)>& is_fused) {
  auto has = [&](const OpInfo& op) { return contains(trace.ops, op, is_fused); };
  return has(kCrossEntropy) || (has(aten("nll_loss_forward")) && has(aten("_log_softmax")));
}

Trace recognize_losses(const Trace& trace, const ValueSet& active, const std::function<bool(Device)>& is_fused) {
  const OpInfo& join = aten("cat");
  // The rule of `cat` is there for its empty operands.
  auto keep_whole = [&](const Op& op) {
    auto is_empty = [](const Value& part) { return part.numel() == 0; };
    return op.info->derivative && !(op.is(join) && std::ranges::none_of(op.args.tensors(), is_empty));
  };
  const OpInfo& likelihood = aten("nll_loss_forward");
  Trace opened = eliminate_dead_code(flatten(trace, keep_whole));
  Trace recognized = replace_ops(opened, [&](Builder& b, const Op& op, const SoleUses& uses) {
    if (!op.is(likelihood) || !is_fused(op.result().device()) || uses.count(op.results[1]) > 0) return false;
    const Value& scores = op.args[0].tensor();
    const Op* log_softmax = log_softmax_behind(scores, uses);
    if (log_softmax == nullptr || active.contains(scores) != active.contains(log_softmax->args[0].tensor()))
      return false;
    Args args = op.args;
    args.positional[0] = reshape(b, log_softmax->args[0].tensor(), scores.sizes());
    define_as(b, op.result(), convert(b, wide_cross_entropy(b, args), op.result().dtype()));
    return true;
  });
  return replace_ops(recognized, [](Builder& b, const Op& op, const SoleUses& uses) {
    return op.is(prims::kCat) && emit_joined_loss(b, op, uses);
  });
}

ValueSet logit_sources(const Trace& trace) {
  ValueSet sources;
  for (auto op = trace.ops.rbegin(); op != trace.ops.rend(); ++op) {
    bool passes_on = (*op)->is(Family::kView) || is_exact_copy(**op);
    if ((*op)->is(kCrossEntropy) || (passes_on && sources.contains((*op)->result())))
      sources.insert((*op)->args[0].tensor());
  }
  return sources;
}

void define_as(Builder& b, const Value& existing, const Value& computed) {
  Op op = b.draft(prims::kCopy, {computed, existing.strides()});
  op.results = {existing};
  b.append(std::move(op));
}

}  // namespace fulmen
