#include "kernels/hopper_matmul/rewriting.h"

#include <algorithm>
#include <cmath>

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

Value with_finite_corrections(Builder& b, const Value& pieces, int dim) {
  if (pieces.size(dim) == 1) return pieces;
  ops::Term x{b, pieces};
  ops::Term place{b, ops::positions(b, pieces.sizes(), dim, pieces.device())};
  return where(place.eq(0) | (x(prims::kAbs) < HUGE_VAL), x, 0);
}

Value bfloat16_pieces(Builder& b, const Value& matrix, const std::vector<int>& pieces, int dim, int contiguous_dim) {
  if (contiguous_dim == 0)
    return ops::transpose(b, bfloat16_pieces(b, ops::transpose(b, matrix, 0, 1), pieces, 1 - dim, 1), 0, 1);
  Value padded = ops::pad(b, matrix, dim, 0, divide_up(matrix.size(dim), ops::kHalfAlignment) * ops::kHalfAlignment);
  Shape sizes = padded.sizes();
  sizes.insert(sizes.begin() + dim, std::ssize(pieces));
  ops::Term place{b, ops::positions(b, sizes, dim, matrix.device())};
  ops::Term rest{b, ops::broadcast(b, ops::unsqueeze(b, padded, {dim}), sizes)};
  // As one formula for all, so that one kernel stores them.
  for (int piece = 1; piece <= std::ranges::max(pieces); ++piece) {
    auto first = std::ranges::find_if(pieces, [&](int each) { return each >= piece; });
    bool is_alone = std::ranges::count_if(pieces, [&](int each) { return each >= piece; }) == 1;
    ops::Term difference = rest - rest.to(DType::kBF16).wide();
    rest.value = where(is_alone ? place.eq(first - pieces.begin()) : place >= first - pieces.begin(), difference, rest);
  }
  rest.value = with_finite_corrections(b, rest, dim);
  Shape joined = padded.sizes();
  joined[dim] = joined[dim] * std::ssize(pieces);
  return ops::reshape(b, ops::with_strides(b, rest.to(DType::kBF16), contiguous_strides(sizes)), joined);
}

void give_result(Builder& b, const Value& result, const Value& value) {
  Value shaped = ops::reshape(b, value, result.sizes());
  Op copy = b.draft(prims::kCopy, {shaped, result.strides()});
  copy.results = {result};
  b.append(std::move(copy));
}

}  // namespace fulmen::kernels
