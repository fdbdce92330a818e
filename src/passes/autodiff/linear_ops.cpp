#include "passes/autodiff/linear_ops.h"

#include <algorithm>

#include "ops/accumulation.h"
#include "ops/backward.h"
#include "ops/tensor.h"
#include "passes/simplify/flatten.h"

namespace fulmen {
namespace {

struct Original : Attachment {
  Original(OpRef op, ForwardRule rule) : op(std::move(op)), rule(std::move(rule)) {}
  OpRef op;
  ForwardRule rule;
};

bool is_linear_with_inexact_gradient(const Op& op) {
  static const std::unordered_set<std::string> kTargets = {"aten::embedding",    "aten::embedding_dense_backward",
                                                           "aten::max_unpool2d", "aten::max_unpool3d",
                                                           "aten::index_put",    "aten::index_put_",
                                                           "aten::index_copy",   "aten::index_copy_",
                                                           "aten::scatter.src",  "aten::scatter_.src",
                                                           "aten::put",          "aten::put_"};
  return kTargets.contains(op.info->target) && (op.is(Family::kLibrary) || op.info->derivative);
}

// PyTorch's forward mode differs from the transposed gradient for these too, and they cannot simply be applied again.
bool needs_pytorch_rule(const Op& op) {
  static const std::unordered_set<std::string> kNames = {"ltorch.logcumsumexp",
                                                         "ltorch.triangular_solve",
                                                         "ltorch.linalg_cholesky_ex",
                                                         "ltorch.cholesky",
                                                         "ltorch._linalg_eigh",
                                                         "ltorch.cholesky_inverse",
                                                         "prims.jvp"};
  if (op.is(prims::kPrefixScan)) return op.args[2] == Arg(prims::kLogSumExp.name);
  bool is_mapped = op.info->name == "vmap";
  std::string name = is_mapped ? op.args[0].as<Foreign>().text : cat(op.info->module, ".", op.info->name);
  return kNames.contains(name) || (is_mapped && name == "ltorch.embedding");
}

Values apply_again(Builder& b, const Op& op, const Values& tangents) {
  auto tangent = tangents.begin();
  Args args = op.args.with_tensors([&](const Value& operand) {
    Value given = *tangent++;
    if (!is_differentiable(operand.dtype())) return operand;
    return given ? given : ops::full_like(b, operand, 0);
  });
  if (op.info->decompose) return {b.emit_one(*op.info, args)};
  Op again = op;
  again.args = args;
  Values results = again.results = {b.new_value(op.result().type())};
  b.append(std::move(again));
  return results;
}

// The cotangents are the tangents of the original's operands, other than its indices.
void apply_original(Backward& d) {
  const auto& original = static_cast<const Original&>(*d.op.attachment);
  Values tangents;
  auto given = d.cotangents.begin();
  for (const Value& operand : original.op->args.tensors())
    tangents.push_back(is_differentiable(operand.dtype()) ? *given++ : Value());
  Values results = original.rule(d.builder, *original.op, tangents);
  for (size_t i = 0; i < results.size(); ++i) {
    if (results[i] && d[i].is_tensor()) d.give(d[i], [&] { return results[i]; });
  }
}

const OpInfo kTransposed = {.module = "prims", .name = "transposed", .derivative = apply_original};

void apply_transposed(Backward& d) {
  Args cotangents;
  cotangents.positional.assign(d.cotangents.begin(), d.cotangents.end());
  Op transposed = d.builder.draft(kTransposed, cotangents);
  transposed.attachment = d.op.attachment;
  for (const Value& operand : d.op.args.tensors()) {
    if (!is_differentiable(operand.dtype())) continue;
    transposed.results.push_back(
        d.builder.new_value(contiguous_type(operand.dtype(), operand.device(), operand.sizes())));
  }
  Values gradients = transposed.results;
  d.builder.append(std::move(transposed));
  auto gradient = gradients.begin();
  for (const Value& operand : d.op.args.tensors()) {
    if (is_differentiable(operand.dtype())) d.give(operand, [found = *gradient++] { return found; });
  }
}

const OpInfo kLinear = {.module = "prims", .name = "linear", .derivative = apply_transposed};

}  // namespace

Trace with_exact_transposes(const Trace& trace, const ForwardRule& pytorch_rule) {
  Trace marked = flatten(trace, [](const Op& op) { return static_cast<bool>(op.info->derivative); });
  for (OpRef& op : marked.ops) {
    bool is_linear = is_linear_with_inexact_gradient(*op);
    if (!is_linear && !needs_pytorch_rule(*op)) continue;
    Op linear{.info = &kLinear, .args = op->args, .results = op->results, .line = op->line, .no_grad = op->no_grad};
    linear.attachment = std::make_shared<Original>(op, is_linear ? apply_again : pytorch_rule);
    linear.constant_results = op->constant_results;
    op = std::make_shared<const Op>(std::move(linear));
  }
  return marked;
}

}  // namespace fulmen
