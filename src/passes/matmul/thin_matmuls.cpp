#include "passes/matmul/thin_matmuls.h"

#include "ops/matmul.h"
#include "ops/tensor.h"
#include "symbolic/assumptions.h"

namespace fulmen {
namespace {

using namespace ops;

// Fewer rows are the business of the fuser's matrix-vector kernels.
constexpr int64_t kLeastRows = 17;

constexpr int64_t kMostResultsToSplit = 128 * 128;
constexpr int64_t kMostThinRows = 128;
constexpr int64_t kLeastLength = 1024;
constexpr int64_t kPieceLength = 128;

std::optional<Matmul> thin_matmul(const Op& op) {
  std::optional<Matmul> matmul = as_plain_matmul(op);
  if (!matmul || !op.result().device().is_cuda() || op.result().dtype() != DType::kF32) return std::nullopt;
  int64_t rows = matmul->m().estimate();
  bool is_long = matmul->k().estimate() >= kLeastLength;
  return is_long && rows >= kLeastRows && rows <= kMostThinRows && op.result().numel() != 0 ? matmul : std::nullopt;
}

// A symbolic result could grow until the pieces took too much memory.
bool is_worth_splitting(const Matmul& matmul, const Value& result) {
  return floor_mod(matmul.k(), kPieceLength) == 0 && known_at_most(result.numel(), kMostResultsToSplit);
}

Value multiply_in_pieces(Builder& b, const Value& left, const Value& right) {
  Expr pieces = floor_div(left.size(1), kPieceLength);
  Value lefts = transpose(b, reshape(b, left, {left.size(0), pieces, kPieceLength}), 0, 1);
  Value rights = reshape(b, right, {pieces, kPieceLength, right.size(1)});
  return reduce(b, prims::kSum, matmul(b, lefts, rights), {0}, false);
}

}  // namespace

Trace reshape_thin_matmuls(const Trace& flat) {
  Rewriter rewriter(flat);
  for (const OpRef& original : flat.ops) {
    OpRef op = rewriter.rebound(original);
    Builder& b = rewriter.at(*op);
    std::optional<Matmul> matmul = thin_matmul(*op);
    bool splits = matmul && is_worth_splitting(*matmul, op->result());
    if (!matmul || (!splits && !matmul->bias)) {
      b.append(op);
      continue;
    }
    Value left = matmul->a_matrix(b);
    Value right = matmul->b_matrix(b);
    Term total{b, splits ? multiply_in_pieces(b, left, right) : ops::matmul(b, left, right)};
    total.value = reshape(b, total, op->result().sizes());
    Op result =
        b.draft(prims::kCopy, {matmul->bias ? (total + matmul->bias).value : total.value, op->result().strides()});
    result.results = op->results;
    b.append(std::move(result));
  }
  return rewriter.finish();
}

}  // namespace fulmen
