#include "kernels/matmul/narrow_matmuls.h"

#include "ops/matmul.h"
#include "ops/tensor.h"

namespace fulmen::kernels {
namespace {

bool is_outer_product(const Op& op) {
  std::optional<ops::Matmul> matmul = ops::as_matmul(op);
  return matmul && matmul->is_ordinary && !matmul->is_transposed && !matmul->bias && matmul->k() == 1 &&
         is_basic(op.result().dtype()) && op.result().device().is_cuda();
}

}  // namespace

Trace open_outer_products(const Trace& trace, const Options& options) {
  if (!options.is_inference) return trace;
  Trace result = trace.without_ops();
  Builder b(result);
  for (const OpRef& op : trace.ops) {
    if (!is_outer_product(*op) || !options.enabled(op->result().device())) {
      b.append(op);
      continue;
    }
    b.at(*op);
    auto factor = [&](size_t side) { return ops::broadcast(b, op->args[side].tensor(), op->result().sizes()); };
    // A sum starts from zero, which turns -0 into 0.
    Op sum = b.draft(prims::kAdd, {b.emit_one(prims::kMul, {factor(0), factor(1)}), 0.0});
    sum.results = op->results;
    b.append(std::move(sum));
  }
  return result;
}

}  // namespace fulmen::kernels
