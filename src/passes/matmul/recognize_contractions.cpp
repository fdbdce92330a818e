#include "passes/matmul/recognize_contractions.h"

#include <algorithm>

#include "ops/matmul.h"
#include "ops/tensor.h"
#include "passes/simplify/dce.h"

namespace fulmen {
namespace {

// Below these a matmul's tiles are mostly empty, or its launch and its operands' copies cost more than the loops.
constexpr int64_t kLeastSide = 16;
constexpr int64_t kLeastMultiplications = 1 << 22;

bool contains(const Dims& dims, int dim) { return std::ranges::count(dims, dim) > 0; }

// The dimensions along which each value of a trace only repeats itself.
class Repeats {
 public:
  explicit Repeats(const Trace& trace) {
    for (const OpRef& op : trace.ops) {
      if (!op->is(Family::kElementwise)) continue;
      Dims dims = all_dims(op->result().rank());
      for (const Value& operand : op->args.tensors())
        std::erase_if(dims, [&](int dim) { return !along(operand, dim); });
      if (!dims.empty()) computed_[op->result()] = std::move(dims);
    }
  }

  bool along(const Value& value, int dim) const {
    auto found = computed_.find(value);
    return value.size(dim) != 1 &&
           (value.strides()[dim] == 0 || (found != computed_.end() && contains(found->second, dim)));
  }

 private:
  ValueMap<Dims> computed_;
};

// `sum(a * b)`, with its dimensions sorted by the part that they play in a matmul.
struct Contraction {
  Value a, b;
  Dims batch, m, n, k;
  Dims neither;  // Both factors repeat along these.
};

// The product that a sum adds up. A bfloat16 one need not be rounded first. In float16 that could hide an overflow.
const Op* product_in(const Op& sum, const ValueMap<const Op*>& made_by) {
  for (const Op* op = &sum;;) {
    const Value& operand = op->args[0].tensor();
    auto maker = made_by.find(operand);
    if (maker == made_by.end() || (operand.dtype() != sum.result().dtype() && operand.dtype() != DType::kBF16))
      return nullptr;
    op = maker->second;
    if (!op->is(prims::kConvert)) return op->is(prims::kMul) && op->args.tensors().size() == 2 ? op : nullptr;
  }
}

std::optional<Contraction> find_contraction(const Op& sum, const ValueMap<const Op*>& made_by, const Repeats& repeats) {
  const Op* product = sum.result().dtype() == DType::kF32 ? product_in(sum, made_by) : nullptr;
  if (product == nullptr || product->result().numel().estimate() < kLeastMultiplications) return std::nullopt;
  Contraction found{product->args[0].tensor(), product->args[1].tensor()};
  for (int dim : all_dims(found.a.rank())) {
    bool a_repeats = repeats.along(found.a, dim);
    bool b_repeats = repeats.along(found.b, dim);
    if ((a_repeats || b_repeats) && found.a.size(dim).range().low < 1) return std::nullopt;
    Dims& shared = contains(sum.args[1].dims(), dim) ? found.k : found.batch;
    (a_repeats ? (b_repeats ? found.neither : found.n) : (b_repeats ? found.m : shared)).push_back(dim);
  }
  auto is_long = [&](const Dims& dims) { return ops::extent(found.a, dims).estimate() >= kLeastSide; };
  return is_long(found.m) && is_long(found.n) && is_long(found.k) ? std::optional(found) : std::nullopt;
}

Dims joined(std::initializer_list<Dims> parts) {
  Dims all;
  for (const Dims& part : parts) all.insert(all.end(), part.begin(), part.end());
  return all;
}

// A factor as [batch, rows, columns], stored in whichever of the two orders is nearer to its own.
Value as_matrices(Builder& b, Value x, const Dims& repeated, const Dims& batch, const Dims& rows, const Dims& columns) {
  bool is_stored_whole = std::ranges::any_of(repeated, [&](int dim) { return x.strides()[dim] != 0; });
  for (int dim : repeated) x = ops::slice(b, x, dim, 0, 1);
  Dims order = memory_order(x.type());
  auto innermost = std::find_if(order.rbegin(), order.rend(), [&](int dim) { return x.size(dim) != 1; });
  bool is_by_columns = contains(rows, *innermost);
  const Dims& outer = is_by_columns ? columns : rows;
  const Dims& inner = is_by_columns ? rows : columns;
  Shape sizes = {ops::extent(x, batch), ops::extent(x, outer), ops::extent(x, inner)};
  Value arranged = ops::permute(b, ops::convert(b, x, DType::kF32), joined({repeated, batch, outer, inner}));
  // A view would have the fuser store all the repeats.
  if (is_stored_whole) arranged = ops::copy(b, arranged, contiguous_strides(arranged.sizes()));
  Value matrices = ops::reshape(b, arranged, sizes);
  return is_by_columns ? ops::transpose(b, matrices, 1, 2) : matrices;
}

Value contract(Builder& b, const Contraction& c, const Dims& summed) {
  Args args{as_matrices(b, c.a, joined({c.n, c.neither}), c.batch, c.m, c.k),
            as_matrices(b, c.b, joined({c.m, c.neither}), c.batch, c.k, c.n), Arg()};
  args.keywords.emplace_back("exact", true);
  Value product = b.emit_one(ops::kMatmul, std::move(args));
  Dims dims = joined({c.neither, c.batch, c.m, c.n});
  Shape sizes;
  for (int dim : dims) sizes.push_back(c.a.size(dim));
  Dims order = all_dims(static_cast<int>(dims.size()));
  std::ranges::sort(order, {}, [&](int position) { return dims[position]; });
  Value unflattened = ops::reshape(b, product, {sizes.begin() + std::ssize(c.neither), sizes.end()});
  Value result = ops::permute(b, ops::broadcast(b, unflattened, sizes), order);
  Dims left;  // Summed dimensions that are not in both factors.
  for (int position = 0; position < result.rank(); ++position) {
    if (contains(summed, dims[order[position]])) left.push_back(position);
  }
  return left.empty() ? result : b.emit_one(prims::kSum, {result, left});
}

}  // namespace

Trace recognize_contractions(const Trace& flat, const std::function<bool(Device)>& enabled) {
  auto is_large_sum = [&](const OpRef& op) {
    return op->is(prims::kSum) && enabled(op->result().device()) &&
           op->args[0].tensor().numel().estimate() >= kLeastMultiplications;
  };
  if (std::ranges::none_of(flat.ops, is_large_sum)) return flat;
  ValueMap<const Op*> made_by = producers(flat);
  Repeats repeats(flat);
  Trace result = flat.without_ops();
  Builder b(result);
  for (const OpRef& op : flat.ops) {
    std::optional<Contraction> found = is_large_sum(op) ? find_contraction(*op, made_by, repeats) : std::nullopt;
    if (!found) {
      b.append(op);
      continue;
    }
    Op last = b.at(*op).draft(prims::kCopy, {contract(b, *found, op->args[1].dims()), op->result().strides()});
    last.results = op->results;
    b.append(std::move(last));
  }
  return eliminate_dead_code(result);
}

}  // namespace fulmen
