#include "fusion/split.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "kernels/hopper_matmul/epilogue.h"
#include "loops/graph.h"
#include "loops/guess.h"
#include "loops/pieces.h"
#include "loops/program.h"
#include "ops/accumulation.h"
#include "ops/matmul.h"
#include "ops/tensor.h"
#include "symbolic/polynomial.h"

namespace fulmen::fusion {
namespace {

using namespace loops;

constexpr size_t kMaxCatParts = 16;

// Columns narrower than this are widened by interleaving the pieces. If an operand is broadcast along the rows, a CPU
// then reads one row at a time from far apart, so there it is done only for rows that fit a cache line.
int64_t narrow_columns(const Value& x) { return x.device().is_cuda() ? 32 : 17; }

// Reducing rows shorter than this leaves too much for the second step.
constexpr int64_t kShortPiece = 64;

// When a reduction is split, and into how many pieces.
struct Rule {
  int64_t min_elements;
  int64_t min_length;      // A shorter one takes less time than a second kernel.
  int64_t enough_results;  // With this many it is left whole.
  int64_t wanted_results;
  int64_t min_piece;
};
constexpr Rule kCudaRows{1 << 16, 1 << 16, 256, 1024, 1 << 13};
constexpr Rule kCudaRowsInInference{24 << 10, 24 << 10, 256, 1024, 1 << 11};  // There a second kernel starts early.
constexpr Rule kCudaColumns{1 << 18, 2049, 1 << 17, 1 << 20, 16};
constexpr Rule kCpuRows{1 << 17, 1 << 17, 16, 64, 1 << 14};
constexpr Rule kCpuColumns{1 << 17, 256, 1 << 13, 1 << 16, 32};

constexpr int64_t kFewRows = 16;

// A symbolic length is split this much sooner, since other calls may have longer ones.
constexpr int64_t kHeadroom = 4;

const Rule& rule_for(const Op& op, bool is_inference) {
  bool by_rows = reduces_innermost(op);
  if (by_rows && is_inference && op.result().device().is_cuda() && guess(op.result().numel()) <= kFewRows)
    return kCudaRowsInInference;
  return op.result().device().is_cuda() ? (by_rows ? kCudaRows : kCudaColumns) : (by_rows ? kCpuRows : kCpuColumns);
}

int64_t count_pieces(const Op& op, const Rule& rule, int64_t headroom) {
  Expr extent = ops::extent(op.args[0].tensor(), op.args[1].dims());
  int64_t length = guess(extent);
  int64_t longest = extent.is_constant() ? length : length * headroom;
  int64_t results = guess(op.result().numel());
  if (longest * results < rule.min_elements || results >= rule.enough_results || longest < rule.min_length) return 1;
  return std::clamp<int64_t>(length / rule.min_piece, 2, rule.wanted_results / results);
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
  Value padding = ops::full(b, sizes, prims::identity_of(reduction, x.dtype()), x.dtype(), x.device());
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
                       product(Shape(sizes.begin() + dim + 1, sizes.end())) < narrow_columns(x);
    sizes[dim] = size / pieces;
    sizes.insert(sizes.begin() + dim + (interleaves ? 1 : 0), pieces);
    x = ops::reshape(b, x, sizes);
    for (int& later : dims) later += interleaves ? 0 : 1;
    second.push_back(dim);
  }
  return b.emit_one(reduction, {b.emit_one(reduction, {x, dims}), second});
}

// The same for symbolic sizes, where the number of pieces varies from call to call.
Value reduce_in_varying_pieces(Builder& b, const Op& op, const Rule& rule, const Value& x, const Dims& dims,
                               int64_t pieces) {
  // Whole rows make pieces that need no padding, if there are enough of them.
  for (auto inner = dims.end() - 1; dims.back() == x.rank() - 1 && inner != dims.begin(); --inner) {
    Dims first(inner, dims.end());
    Dims second(dims.begin(), inner);
    if (guess(ops::extent(x, first)) < kShortPiece) continue;
    if (guess(ops::extent(x, second) * op.result().numel()) < rule.enough_results) break;
    return b.emit_one(*op.info, {b.emit_one(*op.info, {x, first}), second});
  }
  Expr extent = ops::extent(x, dims);
  int64_t wanted = std::max(guess(extent) / pieces, rule.min_piece);
  // The nearest power of two, so that similar sizes share a kernel.
  auto length = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(wanted * 3 / 2)));
  // Pieces that end with the innermost dimension keep vectors whole.
  int64_t unit = std::lcm(content(x.size(dims.back())), int64_t{8});
  if (unit <= length) length = length / unit * unit;
  Expr columns = product(Shape(x.sizes().begin() + dims.back() + 1, x.sizes().end()));
  bool interleaves = columns != 1 && columns.is_constant() && columns.value() < narrow_columns(x);
  Expr count = divide_up(extent, length);
  Value arranged = b.emit_one(kPieces, {x, dims, interleaves ? Expr(length) : count, interleaves ? count : Expr(length),
                                        prims::identity_of(*op.info, x.dtype())});
  int first = dims.back() + 1 - static_cast<int>(dims.size());
  Value partial = b.emit_one(*op.info, {arranged, Dims{interleaves ? first : first + 1}});
  return b.emit_one(*op.info, {partial, Dims{first}});
}

Value split_reduction(Builder& b, const Op& op, const Rule& rule, int64_t pieces) {
  const Value& x = op.args[0].tensor();
  Dims reduced = op.args[1].dims();
  Dims order = guess_order(x.type());
  Dims dims;
  Dims kept;
  for (int position = 0; position < x.rank(); ++position) {
    bool is_reduced = std::ranges::count(reduced, order[position]) != 0;
    is_reduced ? dims.push_back(position) : kept.push_back(order[position]);
  }
  Value ordered = ops::permute(b, x, order);
  Value result = !is_symbolic(x.type()) ? reduce_in_pieces(b, *op.info, ordered, dims, pieces)
                                        : reduce_in_varying_pieces(b, op, rule, ordered, dims, pieces);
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

// Whether it is computed element for element from a matmul of a half type, and from no reduction.
bool follows_matmul(const Value& x, const ValueMap<const Op*>& made_by) {
  constexpr size_t kMostValues = 128;
  bool has_matmul = false;
  ValueSet seen = {x};
  for (Values pending = {x}; !pending.empty() && seen.size() <= kMostValues;) {
    auto maker = made_by.find(pending.back());
    pending.pop_back();
    if (maker == made_by.end()) continue;
    const Op& op = *maker->second;
    if (op.is(Family::kReduction)) return false;
    has_matmul |= ops::as_plain_matmul(op) && is_half(op.result().dtype()) && op.result().numel() == x.numel();
    if (!op.is(Family::kElementwise) && !op.is(Family::kView)) continue;
    for (const Value& operand : op.args.tensors()) {
      if (seen.insert(operand).second) pending.push_back(operand);
    }
  }
  return has_matmul && seen.size() <= kMostValues;
}

// `x` as a matrix of [pieces, rows, columns], if a matmul's epilogue could then reduce the rows of each piece.
Value in_pieces_for_epilogue(Builder& b, const Op& op, const ValueMap<const Op*>& made_by) {
  const Value& x = op.args[0].tensor();
  bool reduces_rows = x.rank() > 1 && op.args[1].dims() == all_dims(x.rank() - 1) && is_contiguous(x.type());
  if (!reduces_rows || is_symbolic(x.type()) || !follows_matmul(x, made_by)) return {};
  int64_t rows = ops::extent(x, op.args[1].dims()).value();
  if (rows % kernels::kSummedRows != 0 || x.size(-1).value() < kernels::kPanelSide) return {};
  return ops::reshape(b, x, {rows / kernels::kSummedRows, kernels::kSummedRows, x.size(-1)});
}

OpRef after_first_step(Builder& b, const OpRef& op, const ValueMap<const Op*>& made_by) {
  Value pieces = in_pieces_for_epilogue(b.at(*op), *op, made_by);
  if (!pieces) return op;
  Op second = *op;
  second.args = {b.emit_one(*op->info, {pieces, Dims{1}}), Dims{0}};
  return std::make_shared<const Op>(std::move(second));
}

void append_split(Builder& b, const OpRef& op, bool is_inference, int64_t headroom) {
  const Rule* rule = op->is(Family::kReduction) ? &rule_for(*op, is_inference) : nullptr;
  int64_t pieces = rule != nullptr ? count_pieces(*op, *rule, headroom) : 1;
  bool is_long_cat = op->is(prims::kCat) && op->args[0].tensors().size() > kMaxCatParts;
  if (pieces == 1 && !is_long_cat) return b.append(op);
  b.line = op->line;
  Value result;
  std::vector<OpRef> parts = b.collect([&] {
    result =
        rule == nullptr ? split_cat(b, op->args[0].tensors(), op->args[1]) : split_reduction(b, *op, *rule, pieces);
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
  append_split(b, std::make_shared<const Op>(std::move(last)), is_inference, 1);
}

}  // namespace

Trace split_large_ops(const Trace& trace, const kernels::Options& options) {
  Trace result = trace.without_ops();
  Builder b(result);
  ValueMap<const Op*> made_by = producers(trace);
  for (const OpRef& op : trace.ops) {
    bool may_split = (op->is(Family::kReduction) || op->is(prims::kCat)) && is_fusible(*op);
    if (!may_split || !options.enabled(op->result().device())) {
      b.append(op);
      continue;
    }
    bool may_be_epilogue = op->is(Family::kReduction) && op->result().device().is_cuda() &&
                           options.target.gpu.has_wgmma && count_pieces(*op, rule_for(*op, false), kHeadroom) > 1;
    append_split(b, may_be_epilogue ? after_first_step(b, op, made_by) : op, options.is_inference, kHeadroom);
  }
  return result;
}

}  // namespace fulmen::fusion
