#include "fusion/plan_scatters.h"

#include <algorithm>
#include <bit>

#include "loops/scatters.h"
#include "ops/accumulation.h"
#include "ops/tensor.h"
#include "passes/simplify/dce.h"
#include "passes/uses.h"
#include "symbolic/polynomial.h"

namespace fulmen::fusion {
namespace {

using namespace loops;
using ops::Term;

// Sorting pays where slices are this wide, and it saves this many updates of memory.
constexpr int64_t kLeastSortedWidth = 16;
constexpr int64_t kLeastSortedOnCuda = 1 << 25;
constexpr int64_t kLeastSortedOnCpu = 1 << 22;

// On one core, sorted sums take twice as long as updates in place, but those have only columns to share out.
constexpr int64_t kMostSortedWidthOnCpu = 1024;
constexpr int kLeastSortingCores = 4;

// Sorted indices are int32. This leaves room for the calls in which a symbolic size is larger.
constexpr int64_t kMostSortedRows = 1 << 28;

// The sorted slices are cut into chunks of this length, so that no loop is long even if most have one index.
constexpr int64_t kChunk = 64;

// If a row is likely to have more chunks than this, those are cut into chunks again.
constexpr int64_t kMostChunksOfRow = 16;

// A sum of halves is carried in float32, unless that means widening a tensor of this size for a few updates.
constexpr int64_t kLeastLargeBase = 1 << 20;
constexpr int64_t kSparseRatio = 4;

struct Scatter {
  explicit Scatter(const Op& op)
      : base(op.args[0].tensor()),
        index(op.args[2].tensor()),
        source(op.args[3].tensor()),
        dim(static_cast<int>(op.args[1].integer())),
        reduction(prims::reduction_named(op.args[4])) {}

  bool rounds() const { return is_floating(base.dtype()) && &reduction == &prims::kSum; }
  Expr width() const { return product({base.sizes().begin() + dim + 1, base.sizes().end()}); }

  // Whether each index moves a whole slice.
  bool moves_slices() const {
    return std::ranges::all_of(all_dims(base.rank()), [&](int other) {
      return other == dim ||
             (source.size(other) == base.size(other) && (index.size(other) == 1 || index.strides()[other] == 0));
    });
  }

  Value base, index, source;
  int dim;
  const OpInfo& reduction;
};

// Slices in the order of their indices.
struct Sorted {
  Value keys;    // Those indices.
  Value order;   // Where each slice is in the source. Empty if they are in order there.
  Value starts;  // Where those of each row start, and where the last end.
};

const OpInfo& elementwise_form(const OpInfo& reduction) {
  return &reduction == &prims::kSum ? prims::kAdd : &reduction == &prims::kAmax ? prims::kMaximum : prims::kMinimum;
}

// A row takes its slices up to the first boundary between chunks. Another kernel has reduced the rest beforehand,
// since each chunk does so for the slices of the row that it starts in.
Term reduce_sorted(Builder& b, const Scatter& scatter, const Value& source, const Sorted& sorted, int64_t length) {
  auto reduce = [&](const Value& values, const Value& begins, const Value& ends, int64_t likely, const Value& order) {
    return Term{
        b, b.emit_one(kReduceSegments, {values, scatter.dim, begins, ends, scatter.reduction.name, likely, order})};
  };
  Expr rows = sorted.starts.size(0) - 1;
  auto begins_of = [&](const Value& starts) { return Term{b, ops::slice(b, starts, 0, 0, rows)}; };
  auto ends_of = [&](const Value& starts) { return Term{b, ops::slice(b, starts, 0, 1, rows)}; };
  Term ends = ends_of(sorted.starts);

  Expr chunks = divide_up(source.size(scatter.dim), kChunk);
  Sorted by_chunk{.keys = ops::slice(b, sorted.keys, 0, 0, chunks, kChunk),
                  .starts = (ends.of(sorted.starts) + (kChunk - 1)) / kChunk};
  Term chunk_begins = ends.of(b.emit_one(prims::kIota, {chunks, source.device()})) * kChunk;
  Value row_ends = b.emit_one(prims::kGather, {ends, 0, ops::convert(b, by_chunk.keys, DType::kI64)});
  Value partial = reduce(source, chunk_begins, (chunk_begins + kChunk)(prims::kMinimum, row_ends),
                         std::clamp<int64_t>(length, 2, kChunk), sorted.order);

  Term rest = length > kChunk * kMostChunksOfRow ? reduce_sorted(b, scatter, partial, by_chunk, length / kChunk)
                                                 : reduce(partial, begins_of(by_chunk.starts), ends_of(by_chunk.starts),
                                                          std::max<int64_t>(length / kChunk, 2), {});
  Term own = reduce(source, begins_of(sorted.starts), ends(prims::kMinimum, begins_of(by_chunk.starts) * kChunk),
                    std::min(length, kChunk / 2), sorted.order);
  return own(elementwise_form(scatter.reduction), rest);
}

class Planner {
 public:
  Planner(const Trace& trace, const kernels::Options& options)
      : trace_(trace), options_(options), uses_(trace), result_(trace.without_ops()), b_(result_) {}

  Trace run() {
    for (const OpRef& op : trace_.ops) {
      if (!op->is(prims::kScatterReduce) || !options_.enabled(op->result().device())) {
        b_.append(op);
        continue;
      }
      b_.at(*op);
      Scatter scatter(*op);
      bool must_keep_order = options_.is_deterministic && scatter.base.device().is_cuda() && scatter.rounds();
      if (can_sort(scatter) && (must_keep_order || gains_by_sorting(scatter))) {
        sort_and_reduce(scatter, op->result());
      } else {
        must_keep_order ? b_.append(op) : update_in_place(scatter, op->result());
      }
    }
    return eliminate_dead_code(result_);
  }

 private:
  static bool can_sort(const Scatter& scatter) {
    int64_t rows = guess(scatter.base.size(scatter.dim));
    return scatter.moves_slices() && scatter.base.numel().range().low > 0 && scatter.source.numel() != 0 &&
           rows <= kMostSortedRows;
  }

  bool gains_by_sorting(const Scatter& scatter) const {
    Expr width = scatter.width();
    if (guess(width) < kLeastSortedWidth) return false;
    bool widens = scatter.rounds() && is_half(scatter.base.dtype());
    int64_t saved = guess(scatter.source.numel()) + (widens ? 2 * guess(scatter.base.numel()) : 0);
    if (scatter.base.device().is_cuda()) return saved >= kLeastSortedOnCuda;
    bool leaves_cores_idle = options_.target.cpu.cores >= kLeastSortingCores && guess(width) <= kMostSortedWidthOnCpu;
    // Vectors must divide the width.
    return saved >= kLeastSortedOnCpu && content(width) % 8 == 0 && (widens || leaves_cores_idle);
  }

  void finish(const OpInfo& info, Args args, const Value& result) {
    Op last = b_.draft(info, std::move(args));
    last.results = {result};
    b_.append(std::move(last));
  }

  // The indices of a scatter that moves slices, without their repeats, in a tensor of any shape.
  Value list_indices(const Scatter& scatter) {
    Value index = scatter.index;
    const Op* maker = uses_.producer(index);
    if (maker != nullptr && maker->is(prims::kExpand) &&
        maker->args[0].tensor().size(scatter.dim) == index.size(scatter.dim)) {
      index = maker->args[0].tensor();
    }
    for (int other = 0; other < index.rank(); ++other) {
      if (other != scatter.dim) index = ops::slice(b_, index, other, 0, 1);
    }
    while ((maker = uses_.producer(index)) != nullptr && maker->is(prims::kReshape)) index = maker->args[0].tensor();
    return index;
  }

  // The layers of a network share one sort.
  const Sorted& sort(const Scatter& scatter) {
    Value indices = list_indices(scatter);
    const Expr& rows = scatter.base.size(scatter.dim);
    auto [found, is_new] = sorts_[indices].try_emplace(rows);
    if (is_new) {
      Value keys = ops::convert(b_, ops::reshape(b_, indices, {indices.numel()}), DType::kI32);
      Values sorted = b_.emit(kSortLookups, {keys, rows, -1});
      found->second = {sorted[0], sorted[1], sorted[2]};
    }
    return found->second;
  }

  void sort_and_reduce(const Scatter& scatter, const Value& result) {
    // A power of two, so that similar sizes share their kernels.
    int64_t mean = guess(scatter.source.size(scatter.dim)) / guess(scatter.base.size(scatter.dim));
    auto length = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(std::max<int64_t>(mean, 1))));
    Value source = Term{b_, scatter.source}.wide();
    Term reduced = reduce_sorted(b_, scatter, source, sort(scatter), length);
    Term total = reduced.of(scatter.base).wide()(elementwise_form(scatter.reduction), reduced);
    finish(prims::kCopy, {total.to(result.dtype()), result.strides()}, result);
  }

  // Whether a kernel makes it for this one use.
  bool is_own_temporary(const Value& value) const {
    const Op* maker = uses_.private_producer(value);
    return maker != nullptr && (maker->is(prims::kScatterReduce) || (is_fusible(*maker) && !maker->is(Family::kView)));
  }

  void update_in_place(const Scatter& scatter, const Value& result) {
    int64_t elements = guess(scatter.base.numel());
    bool is_sparse = elements >= kLeastLargeBase && elements >= kSparseRatio * guess(scatter.source.numel());
    bool stays_narrow = !scatter.rounds() || (is_sparse && !scatter.moves_slices());
    DType dtype = stays_narrow ? result.dtype() : math_type(result.dtype());
    Value base = ops::convert(b_, scatter.base, dtype);
    if (!is_own_temporary(base) || base.strides() != result.strides()) base = ops::copy(b_, base, result.strides());
    Args args{base, scatter.dim, scatter.index, ops::convert(b_, scatter.source, dtype), scatter.reduction.name};
    if (dtype == result.dtype()) return finish(kScatterInto, std::move(args), result);
    finish(prims::kConvert, {b_.emit_one(kScatterInto, std::move(args)), result.dtype()}, result);
  }

  const Trace& trace_;
  const kernels::Options& options_;
  SoleUses uses_;
  Trace result_;
  Builder b_;
  ValueMap<std::unordered_map<Expr, Sorted>> sorts_;  // By their indices and the number of rows.
};

}  // namespace

Trace plan_scatters(const Trace& trace, const kernels::Options& options) {
  if (std::ranges::none_of(trace.ops, [](const OpRef& op) { return op->is(prims::kScatterReduce); })) return trace;
  return Planner(trace, options).run();
}

}  // namespace fulmen::fusion
