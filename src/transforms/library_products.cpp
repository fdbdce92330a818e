#include "transforms/library_products.h"

#include "ops/known.h"
#include "ops/tensor.h"
#include "symbolic/assumptions.h"

namespace fulmen {
namespace {

using namespace ops;

// Fewer rows are the business of the fuser's matrix-vector kernels.
constexpr int64_t kLeastRows = 17;
constexpr int64_t kEpilogueAlignment = 8;

constexpr int64_t kMostResultsToSplit = 128 * 128;
constexpr int64_t kMostThinRows = 128;
constexpr int64_t kLeastLength = 1024;
constexpr int64_t kPieceLength = 128;

Expr row_count(const Value& x) { return extent(x, all_dims(x.rank() - 1)); }
Value as_rows(Builder& b, const Value& x) { return reshape(b, x, {row_count(x), x.size(-1)}); }

ValueMap<int> count_uses(const Trace& trace) {
  ValueMap<int> uses;
  for (const OpRef& op : trace.ops) {
    for (const Value& operand : op->args.tensors()) ++uses[operand];
  }
  for (const Value& output : trace.outputs) ++uses[output];
  return uses;
}

bool fits_epilogue(const Op& linear, const Op& gelu) {
  const Value& result = linear.result();
  bool is_close_enough = result.dtype() == DType::kBF16 ||
                         (result.dtype() == DType::kF16 && gelu.args.keyword("approximate") == Arg("tanh"));
  if (!result.device().is_cuda() || !is_close_enough || !linear.args[2].is_tensor()) return false;
  const Value& weight = linear.args[1].tensor();
  auto is_aligned = [](const Expr& size) { return floor_mod(size, kEpilogueAlignment) == 0 && known_less(0, size); };
  return is_aligned(weight.size(0)) && is_aligned(weight.size(1)) && row_count(result).estimate() >= kLeastRows &&
         is_contiguous(linear.args[2].tensor().type()) && same_layout(result.type(), gelu.result().type());
}

struct Product {
  Value left, right, bias;
  bool is_linear;
};

std::optional<Product> thin_product(const Op& op) {
  std::optional<Product> product;
  if (op.is(aten("linear"))) product = {op.args[0].tensor(), op.args[1].tensor(), op.args[2].tensor_or_none(), true};
  if (op.is(aten("mm"))) product = {op.args[0].tensor(), op.args[1].tensor()};
  if (op.is(aten("addmm"))) product = {op.args[1].tensor(), op.args[2].tensor(), op.args[0].tensor()};
  if (!product || !op.result().device().is_cuda() || op.result().dtype() != DType::kF32) return std::nullopt;
  int64_t rows = row_count(op.result()).estimate();
  bool is_long = product->left.size(-1).estimate() >= kLeastLength;
  return is_long && rows >= kLeastRows && rows <= kMostThinRows && op.result().numel() != 0 ? product : std::nullopt;
}

// A symbolic result could grow until the pieces took too much memory.
bool is_worth_splitting(const Product& product, const Value& result) {
  return floor_mod(product.left.size(-1), kPieceLength) == 0 && known_at_most(result.numel(), kMostResultsToSplit);
}

Value multiply_in_pieces(Builder& b, const Value& left, const Value& right) {
  Expr pieces = floor_div(left.size(1), kPieceLength);
  Value lefts = transpose(b, reshape(b, left, {left.size(0), pieces, kPieceLength}), 0, 1);
  Value rights = reshape(b, right, {pieces, kPieceLength, right.size(1)});
  return reduce(b, prims::kSum, b.emit_one(aten("bmm"), {lefts, rights}), {0}, false);
}

}  // namespace

Trace fold_activations(const Trace& trace, const std::function<bool(const Op&)>& is_generated) {
  ValueMap<int> uses = count_uses(trace);
  ValueMap<const Op*> made_by = producers(trace);
  Rewriter rewriter(trace);
  for (const OpRef& op : trace.ops) {
    auto producer = op->is(aten("gelu")) ? made_by.find(op->args[0].tensor()) : made_by.end();
    const Op* linear = producer != made_by.end() && uses[producer->first] == 1 ? producer->second : nullptr;
    if (linear == nullptr || !linear->is(aten("linear")) || !fits_epilogue(*linear, *op) || is_generated(*linear)) {
      rewriter.keep(op);
      continue;
    }
    Builder& b = rewriter.at(*linear);
    Args operands = rewriter.lookup(linear->args);
    Args args{operands[2], as_rows(b, operands[0].tensor()), transpose(b, operands[1].tensor(), 0, 1)};
    args.keywords = {{"use_gelu", true}};
    rewriter.replace(op->result(), reshape(b, b.emit_one(aten("_addmm_activation"), args), op->result().sizes()));
  }
  return rewriter.finish();
}

Trace reshape_thin_products(const Trace& flat) {
  Rewriter rewriter(flat);
  for (const OpRef& original : flat.ops) {
    OpRef op = rewriter.rebound(original);
    Builder& b = rewriter.at(*op);
    std::optional<Product> product = thin_product(*op);
    bool splits = product && is_worth_splitting(*product, op->result());
    if (!product || (!splits && !product->bias)) {
      b.append(op);
      continue;
    }
    Value left = as_rows(b, product->left);
    Value right = product->is_linear ? transpose(b, product->right, 0, 1) : product->right;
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
