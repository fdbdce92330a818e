#include "transforms/linear_ops.h"

#include <algorithm>

#include "base/error.h"
#include "ops/backward.h"
#include "ops/tensor.h"
#include "transforms/flatten.h"

namespace fulmen {
namespace {

struct Original : Attachment {
  explicit Original(OpRef linear) : op(std::move(linear)) {}
  OpRef op;
};

bool has_inexact_gradient(const Op& op) {
  static const std::unordered_set<std::string> kTargets = {"aten::embedding",    "aten::embedding_dense_backward",
                                                           "aten::max_unpool2d", "aten::max_unpool3d",
                                                           "aten::index_put",    "aten::index_put_",
                                                           "aten::index_copy",   "aten::index_copy_",
                                                           "aten::scatter.src",  "aten::scatter_.src",
                                                           "aten::put",          "aten::put_"};
  return kTargets.contains(op.info->target) && (op.is(Family::kLibrary) || op.info->derivative);
}

// PyTorch's forward mode differs from the transposed gradient for these too, and they cannot simply be applied again.
void refuse_other_inexact_gradients(const Op& op) {
  static const std::unordered_set<std::string> kNames = {"ltorch.logcumsumexp", "ltorch.triangular_solve"};
  bool is_mapped = op.info->name == "vmap";
  std::string name = is_mapped ? op.args[0].as<Foreign>().text : cat(op.info->module, ".", op.info->name);
  if (kNames.contains(name) || (is_mapped && name == "ltorch.embedding"))
    throw Unsupported(cat("under jvp, the gradient of ", name, " cannot be transposed"));
}

// The cotangents are the tangents of the original's operands, other than its indices.
void apply_original(Backward& d) {
  Builder& b = d.builder;
  const Op& original = *static_cast<const Original&>(*d.op.attachment).op;
  auto tangent = d.cotangents.begin();
  Args args = original.args.with_tensors([&](const Value& operand) {
    if (!is_differentiable(operand.dtype())) return operand;
    Value given = *tangent++;
    return given ? given : ops::full_like(b, operand, 0);
  });
  d.give(d[0], [&] {
    if (original.info->decompose) return b.emit_one(*original.info, args);
    Op again = original;
    again.args = args;
    again.results = {b.new_value(original.result().type())};
    Value result = again.result();
    b.append(std::move(again));
    return result;
  });
}

const OpInfo kTransposed = {.module = "prims", .name = "transposed", .derivative = apply_original};

void apply_transposed(Backward& d) {
  Op transposed = d.builder.draft(kTransposed, {d.grad()});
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

Trace with_exact_transposes(const Trace& trace) {
  Trace marked = flatten(trace, [](const Op& op) { return static_cast<bool>(op.info->derivative); });
  for (OpRef& op : marked.ops) {
    refuse_other_inexact_gradients(*op);
    if (!has_inexact_gradient(*op)) continue;
    Op linear{.info = &kLinear, .args = op->args, .results = op->results, .line = op->line, .no_grad = op->no_grad};
    linear.attachment = std::make_shared<Original>(op);
    op = std::make_shared<const Op>(std::move(linear));
  }
  return marked;
}

}  // namespace fulmen
