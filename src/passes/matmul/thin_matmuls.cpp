#include "passes/matmul/thin_matmuls.h"

#include "ops/known.h"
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

std::optional<MatrixProduct> thin_product(const Op& op) {
  std::optional<MatrixProduct> product = as_plain_product(op);
  if (!product || !op.result().device().is_cuda() || op.result().dtype() != DType::kF32) return std::nullopt;
  int64_t rows = product->rows().estimate();
  bool is_long = product->depth().estimate() >= kLeastLength;
  return is_long && rows >= kLeastRows && rows <= kMostThinRows && op.result().numel() != 0 ? product : std::nullopt;
}

// A symbolic result could grow until the pieces took too much memory.
bool is_worth_splitting(const MatrixProduct& product, const Value& result) {
  return floor_mod(product.depth(), kPieceLength) == 0 && known_at_most(result.numel(), kMostResultsToSplit);
}

Value multiply_in_pieces(Builder& b, const Value& left, const Value& right) {
  Expr pieces = floor_div(left.size(1), kPieceLength);
  Value lefts = transpose(b, reshape(b, left, {left.size(0), pieces, kPieceLength}), 0, 1);
  Value rights = reshape(b, right, {pieces, kPieceLength, right.size(1)});
  return reduce(b, prims::kSum, b.emit_one(aten("bmm"), {lefts, rights}), {0}, false);
}

}  // namespace

Trace reshape_thin_products(const Trace& flat) {
  Rewriter rewriter(flat);
  for (const OpRef& original : flat.ops) {
    OpRef op = rewriter.rebound(original);
    Builder& b = rewriter.at(*op);
    std::optional<MatrixProduct> product = thin_product(*op);
    bool splits = product && is_worth_splitting(*product, op->result());
    if (!product || (!splits && !product->bias)) {
      b.append(op);
      continue;
    }
    Value left = product->left_matrix(b);
    Value right = product->right_matrix(b);
    Term total{b, splits ? multiply_in_pieces(b, left, right) : b.emit_one(aten("mm"), {left, right})};
    total.value = reshape(b, total, op->result().sizes());
    Op result =
        b.draft(prims::kCopy, {product->bias ? (total + product->bias).value : total.value, op->result().strides()});
    result.results = op->results;
    b.append(std::move(result));
  }
  return rewriter.finish();
}

}  // namespace fulmen
