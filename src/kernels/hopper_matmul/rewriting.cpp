#include "kernels/hopper_matmul/rewriting.h"

#include <algorithm>

#include "ops/collectives.h"
#include "ops/tensor.h"

namespace fulmen::kernels {

bool has_hopper_matmul(const Trace& trace, const Options& options) {
  auto multiplies = [&](const OpRef& op) {
    return op->is(ops::kMatmul) && op->result().device().is_cuda() && options.enabled(op->result().device());
  };
  return options.target.gpu.has_wgmma && options.target.gpu.has_tma && options.allows("hopper_matmul") &&
         std::ranges::any_of(trace.ops, multiplies) && !collectives::has_collectives(trace);
}

std::optional<ops::Matmul> as_float_matmul(const Op& op) {
  std::optional<ops::Matmul> matmul = ops::as_plain_matmul(op);
  return matmul && op.result().dtype() == DType::kF32 && op.result().device().is_cuda() ? matmul : std::nullopt;
}

Values bfloat16_pieces(Builder& b, const Value& x, int count) {
  Values pieces = {ops::convert(b, x, DType::kBF16)};
  for (ops::Term rest{b, x}; std::ssize(pieces) < count; pieces.push_back(rest.to(DType::kBF16))) {
    ops::Term difference = rest - rest.of(pieces.back()).wide();
    // An infinity leaves no rest.
    rest.value = where(difference.is_nan(), 0, difference);
  }
  return pieces;
}

Value join_matrices(Builder& b, Values matrices, int dim, int contiguous_dim) {
  if (contiguous_dim == 0) {
    for (Value& matrix : matrices) matrix = ops::transpose(b, matrix, 0, 1);
    return ops::transpose(b, join_matrices(b, std::move(matrices), 1 - dim, 1), 0, 1);
  }
  Value joined = matrices.size() == 1 ? matrices[0] : b.emit_one(prims::kCat, {matrices, dim});
  return ops::with_strides(b, joined, contiguous_strides(joined.sizes()));
}

void give_result(Builder& b, const Value& result, const Value& value) {
  Value shaped = ops::reshape(b, value, result.sizes());
  Op copy = b.draft(prims::kCopy, {shaped, result.strides()});
  copy.results = {result};
  b.append(std::move(copy));
}

}  // namespace fulmen::kernels
