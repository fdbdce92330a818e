#include "kernels/movement/embedding_gradients.h"

#include <algorithm>

#include "loops/scatters.h"
#include "ops/known.h"
#include "ops/tensor.h"
#include "passes/simplify/dce.h"
#include "passes/uses.h"

namespace fulmen::kernels {
namespace {

// With fewer, PyTorch does without sorting.
constexpr int64_t kLeastLookups = 3072;
constexpr int64_t kFeatureUnit = 8;

bool is_suitable(const Op* op) {
  if (op == nullptr || !op->is(Family::kLibrary) || !op->is(ops::aten("embedding_dense_backward"))) return false;
  const Value& table = op->result();
  auto is_fixed = [](const Expr& size) { return size.is_constant() && size.value() > 0 && size.value() < INT32_MAX; };
  return table.device().is_cuda() && (is_half(table.dtype()) || table.dtype() == DType::kF32) &&
         std::ranges::all_of(table.sizes(), is_fixed) && table.size(1).value() % kFeatureUnit == 0 &&
         op->args[4] == Arg(false) && guess(op->args[1].tensor().numel()) > kLeastLookups &&
         op->args[0].tensor().numel() == op->args[1].tensor().numel() * table.size(1);
}

Value flattened(Builder& b, const Value& x, const Shape& sizes) {
  return ops::reshape(b, ops::with_strides(b, x, contiguous_strides(x.sizes())), sizes);
}

void sum_lookups(Builder& b, const Op& gradient, const Value& addend, const Value& result) {
  const Value& indices = gradient.args[1].tensor();
  Value summands = flattened(b, gradient.args[0].tensor(), {indices.numel(), result.size(1)});
  Values sorted =
      b.emit(loops::kSortLookups, {flattened(b, indices, {indices.numel()}), result.size(0), gradient.args[3]});
  auto sum = [&](const OpInfo& info, Args args, const Value& sums) {
    Op op = b.draft(info, std::move(args));
    op.results = {sums};
    b.append(std::move(op));
  };
  Shape chunks = {floor_div(indices.numel(), kLookupsOfChunk), result.size(1)};
  Value chunk_sums = b.new_value(contiguous_type(DType::kF32, result.device(), chunks));
  Args of_chunks = {summands, sorted[1], sorted[0]};
  of_chunks.keywords.emplace_back("length", kLookupsOfChunk);
  sum(kSumChunks, std::move(of_chunks), chunk_sums);
  sum(kSumRows, {summands, sorted[1], sorted[2], chunk_sums, addend}, result);
}

}  // namespace

const OpInfo kSumChunks = {.module = "prims", .name = "sum_chunks"};
const OpInfo kSumRows = {.module = "prims", .name = "sum_rows"};

Trace sort_embedding_gradients(const Trace& trace, const Options& options) {
  if (!options.allows("sum_rows")) return trace;
  auto is_wanted = [&](const Op* op) { return is_suitable(op) && options.enabled(op->result().device()); };
  if (std::ranges::none_of(trace.ops, [&](const OpRef& op) { return is_wanted(op.get()); })) return trace;
  SoleUses uses(trace);
  Trace result = trace.without_ops();
  Builder b(result);
  auto takes_over_sum = [&](const Op& op, int side) {
    if (!op.is(prims::kAdd) || op.args.tensors().size() != 2) return false;
    const Op* gradient = uses.private_producer(op.args[side].tensor());
    const Value& other = op.args[1 - side].tensor();
    // An addend that the fuser computes is better added there.
    const Op* maker = uses.producer(other);
    if (!is_wanted(gradient) || maker == nullptr || !maker->is(Family::kLibrary)) return false;
    if (other.type() != gradient->result().type() || op.result().type() != other.type()) return false;
    sum_lookups(b.at(*gradient), *gradient, other, op.result());
    return true;
  };
  for (const OpRef& op : trace.ops) {
    if (is_wanted(op.get())) {
      sum_lookups(b.at(*op), *op, {}, op->result());
    } else if (!takes_over_sum(*op, 0) && !takes_over_sum(*op, 1)) {
      b.append(op);
    }
  }
  return eliminate_dead_code(result);
}

}  // namespace fulmen::kernels
