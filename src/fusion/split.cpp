#include "fusion/split.h"

#include <algorithm>

#include "fusion/fuse.h"
#include "fusion/graph.h"
#include "fusion/program_builder.h"
#include "ops/tensor.h"

namespace fulmen::fusion {
namespace {

constexpr size_t kMaxCatParts = 16;

// Columns narrower than this are widened by interleaving the pieces.
constexpr int64_t kNarrowColumns = 32;

// When a reduction is split, and into how many pieces.
struct Rule {
  int64_t min_elements;
  int64_t min_length;      // A shorter one takes less time than a second kernel.
  int64_t enough_results;  // With this many it is left whole.
  int64_t wanted_results;
  int64_t min_piece;
};
constexpr Rule kCudaRows{1 << 16, 1 << 16, 256, 1024, 1 << 13};
constexpr Rule kCudaColumns{1 << 18, 2049, 1 << 17, 1 << 20, 16};
constexpr Rule kCpuRows{1 << 17, 1 << 17, 16, 64, 1 << 14};
constexpr Rule kCpuColumns{1 << 17, 256, 1 << 13, 1 << 16, 32};

int64_t count_pieces(const Op& op) {
  int64_t elements = op.args[0].tensor().numel().value();
  int64_t results = op.result().numel().value();
  bool by_rows = reduces_innermost(op);
  const Rule& rule =
      op.result().device().is_cuda() ? (by_rows ? kCudaRows : kCudaColumns) : (by_rows ? kCpuRows : kCpuColumns);
  if (elements < rule.min_elements || results >= rule.enough_results) return 1;
  int64_t length = elements / results;
  return length < rule.min_length ? 1 : std::min(length / rule.min_piece, rule.wanted_results / results);
}

// A divisor of `size` near `wanted`, or 0. One that leaves a multiple of 8 keeps the pieces aligned.
int64_t divisor_near(int64_t size, int64_t wanted) {
  for (int64_t unit : {8, 1}) {
    for (int64_t distance = 0; distance <= wanted / 2; ++distance) {
      for (int64_t divisor : {wanted - distance, wanted + distance}) {
        if (divisor > 1 && size % (divisor * unit) == 0) return divisor;
      }
    }
  }
  return 0;
}

// `x` lengthened along `dim` with elements that the reduction ignores.
Value padded(Builder& b, const OpInfo& reduction, const Value& x, int dim, int64_t size) {
  Shape sizes = x.sizes();
  sizes[dim] = size - x.size(dim);
  Value padding = ops::full(b, sizes, identity_of(reduction, x.dtype()), x.dtype(), x.device());
  return b.emit_one(prims::kCat, {Values{x, padding}, dim});
}

// Reduces in two steps. The dimensions of `x` are in memory order.
Value reduce_in_pieces(Builder& b, const OpInfo& reduction, Value x, Dims dims, int64_t pieces) {
  // The outer reduced dimensions wait for the second step, and the next one is shared between the two.
  Dims second;
  while (dims.size() > 1 && x.size(dims[0]).value() <= pieces) {
    pieces /= x.size(dims[0]).value();
    second.push_back(dims[0]);
    dims.erase(dims.begin());
  }
  if (pieces > 1) {
    int dim = dims[0];
    int64_t size = x.size(dim).value();
    if (int64_t divisor = divisor_near(size, pieces)) {
      pieces = divisor;
    } else {
      int64_t length = (size + pieces - 1) / pieces;
      pieces = (size + length - 1) / length;
      if (size != pieces * length) x = padded(b, reduction, x, dim, size = pieces * length);
    }
    Shape sizes = x.sizes();
    bool interleaves = dims.back() != x.rank() - 1 && dims.size() == 1 &&
                       product(Shape(sizes.begin() + dim + 1, sizes.end())) < kNarrowColumns;
    sizes[dim] = size / pieces;
    sizes.insert(sizes.begin() + dim + (interleaves ? 1 : 0), pieces);
    x = ops::reshape(b, x, sizes);
    for (int& later : dims) later += interleaves ? 0 : 1;
    second.push_back(dim);
  }
  return b.emit_one(reduction, {b.emit_one(reduction, {x, dims}), second});
}

Value split_reduction(Builder& b, const Op& op, int64_t pieces) {
  const Value& x = op.args[0].tensor();
  Dims reduced = op.args[1].dims();
  Dims order = memory_order(x.type());
  Dims dims;
  Dims kept;
  for (int position = 0; position < x.rank(); ++position) {
    bool is_reduced = std::ranges::count(reduced, order[position]) != 0;
    is_reduced ? dims.push_back(position) : kept.push_back(order[position]);
  }
  Value result = reduce_in_pieces(b, *op.info, ops::permute(b, x, order), dims, pieces);
  Dims restore = all_dims(result.rank());
  std::ranges::sort(restore, {}, [&](int dim) { return kept[dim]; });
  return ops::permute(b, result, restore);
}

Value split_cat(Builder& b, Values parts, const Arg& dim) {
  while (parts.size() > kMaxCatParts) {
    Values joined;
    for (auto next = parts.begin(); next != parts.end();) {
      auto end = next + std::min<ptrdiff_t>(kMaxCatParts, parts.end() - next);
      joined.push_back(b.emit_one(prims::kCat, {Values(next, end), dim}));
      next = end;
    }
    parts = std::move(joined);
  }
  return b.emit_one(prims::kCat, {parts, dim});
}

void append_split(Builder& b, const OpRef& op) {
  int64_t pieces = op->is(Family::kReduction) ? count_pieces(*op) : 1;
  bool is_long_cat = op->is(prims::kCat) && op->args[0].tensors().size() > kMaxCatParts;
  if (pieces == 1 && !is_long_cat) return b.append(op);
  b.line = op->line;
  Value result;
  std::vector<OpRef> parts = b.collect([&] {
    result = is_long_cat ? split_cat(b, op->args[0].tensors(), op->args[1]) : split_reduction(b, *op, pieces);
  });
  // The last op gives the original value, so that nothing downstream changes.
  Op last = *parts.back();
  if (last.is(Family::kView)) {
    last = b.draft(prims::kCopy, {result, op->result().strides()});
  } else {
    parts.pop_back();
  }
  last.results = op->results;
  for (const OpRef& part : parts) b.append(part);
  append_split(b, std::make_shared<const Op>(std::move(last)));
}

}  // namespace

Trace split_large_ops(const Trace& trace, const std::function<bool(Device)>& enabled) {
  Trace result = trace.without_ops();
  Builder b(result);
  for (const OpRef& op : trace.ops) {
    bool may_split = (op->is(Family::kReduction) || op->is(prims::kCat)) && is_fusible(*op);
    may_split&& enabled(op->result().device()) ? append_split(b, op) : b.append(op);
  }
  return result;
}

}  // namespace fulmen::fusion
