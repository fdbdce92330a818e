#include "passes/matmul/pad_matmuls.h"

#include <utility>

#include "ops/matmul.h"
#include "ops/tensor.h"
#include "passes/simplify/dce.h"

namespace fulmen {
namespace {

using namespace ops;

// The multiplications over which the faster kernel makes up for copying one element, and for the further launches.
constexpr double kWorkOfCopy = 220;
constexpr double kWorkOfLaunches = 1e9;

double likely(const Expr& size) { return static_cast<double>(size.estimate()); }

class Padder {
 public:
  Padder(Builder& b, const Trace& trace) : b_(b), made_by_(producers(trace)) {}

  // False if the op is best left as it is.
  bool rewrite(const Op& op) {
    std::optional<Matmul> matmul = as_plain_matmul(op);
    if (!matmul || !is_half_on_gpu(op.result())) return false;
    const Value& first = matmul->a;
    const Value& second = matmul->b;
    const Value& addend = matmul->bias;
    bool is_transposed = matmul->is_transposed;
    Expr rows = matmul->m();
    const Expr& depth = first.size(-1);
    const Expr& columns = op.result().size(-1);

    // Only the sizes along which some matrix is contiguous matter.
    bool is_first_by_columns = first.rank() == 2 && is_by_columns(first);
    bool is_depth_contiguous = !is_first_by_columns || is_by_columns(second) != is_transposed;
    Expr all_rows = is_first_by_columns ? rounded_up(rows) : rows;
    Expr all_depth = is_depth_contiguous ? rounded_up(depth) : depth;
    Expr all_columns = rounded_up(columns);
    double copied = (all_rows != rows || all_depth != depth ? likely(rows * depth) : 0) +
                    (all_depth != depth || all_columns != columns ? likely(depth * columns) : 0) +
                    (all_rows != rows || all_columns != columns ? likely(rows * columns) : 0);
    // A kernel for misaligned operands also moves them at about half the speed.
    double gain = likely(rows * depth) * likely(columns) +
                  kWorkOfCopy / 2 * likely(rows * depth + depth * columns + rows * columns);
    if (copied == 0 || gain < kWorkOfCopy * copied + kWorkOfLaunches) return false;

    b_.at(op);
    Value left = padded(first.rank() == 2 ? first : reshape(b_, first, {rows, depth}), {all_rows, all_depth});
    Value right = is_transposed ? transpose(b_, padded(second, {all_columns, all_depth}), 0, 1)
                                : padded(second, {all_depth, all_columns});
    Value whole = ops::matmul(b_, left, right, addend ? padded_addend(addend, {all_rows, all_columns}) : Value());
    Value part = slice(b_, slice(b_, whole, 0, 0, rows), 1, 0, columns);
    Op result = b_.draft(prims::kCopy, {reshape(b_, part, op.result().sizes()), op.result().strides()});
    result.results = op.results;
    b_.append(std::move(result));
    before_cutting_[op.result()] = whole;
    return true;
  }

 private:
  static Expr rounded_up(const Expr& size) {
    return size.is_constant() && size != 1 ? steps_within(size, kHalfAlignment) * kHalfAlignment : size;
  }

  Value padded(const Value& x, const Shape& sizes) {
    if (x.sizes() == sizes) return x;
    auto maker = made_by_.find(x);
    if (x.rank() == 2 && is_by_columns(x)) {
      bool is_transposed =
          maker != made_by_.end() && maker->second->is(prims::kPermute) && maker->second->args[1].dims() == Dims{1, 0};
      Value by_rows = is_transposed ? maker->second->args[0].tensor() : transpose(b_, x, 0, 1);
      return transpose(b_, padded(by_rows, {sizes[1], sizes[0]}), 0, 1);
    }
    Value& known = padded_[x];
    if (known && known.sizes() == sizes) return known;
    known = x;
    for (int dim = 0; dim < x.rank(); ++dim) {
      Shape longer = known.sizes();
      if (std::exchange(longer[dim], sizes[dim]) == sizes[dim]) continue;
      known = b_.emit_one(prims::kUpdateSlice, {full(b_, longer, 0, x.dtype(), x.device()), known, dim, 0, 1});
    }
    return known;
  }

  // What an addend has in its padding is cut off again, so a running total stays padded.
  Value padded_addend(const Value& x, const Shape& sizes) {
    if (auto found = before_cutting_.find(x); found != before_cutting_.end() && found->second.sizes() == sizes)
      return found->second;
    Shape own = x.sizes();
    for (int back = 1; back <= x.rank(); ++back) {
      if (x.size(-back) != 1) own[x.rank() - back] = sizes[2 - back];
    }
    return padded(x, own);
  }

  Builder& b_;
  ValueMap<const Op*> made_by_;
  ValueMap<Value> padded_, before_cutting_;
};

}  // namespace

Trace pad_matmuls(const Trace& flat) {
  Trace result = flat.without_ops();
  Builder b(result);
  Padder padder(b, flat);
  bool has_changed = false;
  for (const OpRef& op : flat.ops) {
    if (padder.rewrite(*op)) {
      has_changed = true;
    } else {
      b.append(op);
    }
  }
  return has_changed ? eliminate_dead_code(result) : result;
}

}  // namespace fulmen
