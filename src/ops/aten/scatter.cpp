// Ops that write at indices.
#include <algorithm>
#include <utility>

#include "ops/accumulation.h"
#include "ops/aten/indexing.h"
#include "ops/aten/numbers.h"
#include "ops/aten/registry.h"
#include "symbolic/assumptions.h"

namespace fulmen::ops {
namespace {

using namespace prims;

// Beyond this many indices in a row, comparing every element with each costs more than PyTorch's scatter.
constexpr int64_t kMaxScatteredPerRow = 8;

// Which elements of (x, dim, index) are selected, if each row along `dim` has few indices.
Term selected_elements(Builder& b, const Args& args) {
  const Value& x = args[0].tensor();
  const Value& index = args[2].tensor();
  int dim = dimension(args[1], x.rank());
  require(index.dtype() == DType::kI64 && index.rank() == x.rank() && index.device() == x.device());
  Shape sizes = x.sizes();
  const Expr& count = sizes[dim] = index.size(dim);
  require(count.is_constant() && count > 0 && count <= kMaxScatteredPerRow && decide_equal(index.sizes(), sizes) &&
          x.size(dim) > 0);
  Term position{b, positions(b, x.sizes(), dim, x.device())};
  Value selected;
  for (int64_t i = 0; i < count; ++i) {
    Term matches = position.eq(b.emit_one(kCheckIndex, {slice(b, index, dim, i, 1), x.size(dim), "RuntimeError"}));
    selected = selected ? matches | selected : matches;
  }
  return position.of(selected);
}

Value scatter_number(Builder& b, const Args& args) {
  const Value& x = args[0].tensor();
  require(fits(args[3], x.dtype()));
  Term result = where(selected_elements(b, args), args[3], x);
  return with_strides(b, result, contiguous_strides(x.sizes()));
}

// What is scattered into the first argument of (base, dim, index, source).
struct Scatter {
  Scatter(Builder& b, const Args& args)
      : base{b, args[0].tensor()}, dim(dimension(args[1], base.value.rank())), source(args[3].tensor()) {
    require(source.rank() == base.value.rank() && source.dtype() == base.value.dtype());
    require(source.device() == base.value.device() && args[2].tensor().device() == source.device());
    require(base.value.numel() != 0 && args[2].tensor().numel() != 0);
  }

  Term into(const Value& start, const Value& values, const OpInfo& reduction) const {
    return base.of(base.b.emit_one(kScatterReduce,
                                   {start, dim, broadcast(base.b, index, values.sizes()), values, reduction.name}));
  }

  Term base;
  int dim;
  Value source;
  Value index;  // Checked, and of size 1 along the other dimensions where it only repeats itself.
};

// As in `scatter_add`, with an index for each element.
Scatter by_element(Builder& b, const Args& args) {
  Scatter scatter(b, args);
  const Value& base = scatter.base;
  Value index = args[2].tensor();
  require(index.rank() == base.rank());
  for (int dim = 0; dim < base.rank(); ++dim) {
    Expr size = index.size(dim);
    require(size <= scatter.source.size(dim) && (dim == scatter.dim || size <= base.size(dim)));
    scatter.source = slice(b, scatter.source, dim, 0, size);
    if (dim != scatter.dim && index.strides()[dim] == 0 && size > 0) index = slice(b, index, dim, 0, 1);
  }
  scatter.index = checked_index(b, index, base.size(scatter.dim), "RuntimeError");
  return scatter;
}

// As in `index_add`, with an index for each slice.
Scatter by_slice(Builder& b, const Args& args, const char* error) {
  Scatter scatter(b, args);
  const Value& index = args[2].tensor();
  Shape sizes = scatter.base.value.sizes();
  Expr size = std::exchange(sizes[scatter.dim], index.numel());
  require(index.rank() == 1 && decide_equal(scatter.source.sizes(), sizes));
  Shape line(sizes.size(), 1);
  line[scatter.dim] = index.numel();
  scatter.index = reshape(b, checked_index(b, index, size, error), line);
  return scatter;
}

Value scatter_add(Builder& b, const Args& args) {
  Scatter scatter = by_element(b, args);
  const Term& x = scatter.base;
  Shape one_for_each_row = x.value.sizes();
  one_for_each_row[scatter.dim] = 1;
  if (scatter.source.sizes() != one_for_each_row) return scatter.into(x, scatter.source, kSum);
  // As in the gradient of a gather of labels. This way it fuses with what reads it too.
  Term selected = x.of(positions(b, x.value.sizes(), scatter.dim, x.value.device())).eq(scatter.index);
  return with_strides(b, where(selected, x + scatter.source, x), contiguous_strides(x.value.sizes()));
}

Value index_add(Builder& b, const Args& args) {
  const Value& base = args[0].tensor();
  const Arg& alpha = args.keyword("alpha");
  bool is_plain = alpha.is_none() || equals(alpha, 1);
  int dim = dimension(args[1], base.rank());
  // Eager hands these to `scatter_add`, which reports a bad index differently.
  bool is_handed_on =
      is_plain && base.rank() > 1 && (dim == 0 || dim == base.rank() - 1) && args[2].tensor().dtype() == DType::kI64;
  Scatter scatter = by_slice(b, args, is_handed_on ? "RuntimeError" : "IndexError");
  if (is_plain) return scatter.into(base, scatter.source, kSum);
  require(base.dtype() != DType::kBool && (is_floating(base.dtype()) || !alpha.is_float()) &&
          fits(alpha, base.dtype()));
  return scatter.into(base, scatter.base.of(scatter.source) * alpha, kSum);
}

// For `scatter_reduce` and `index_reduce`, whose fifth argument names the reduction.
Value reduce_scattered(const Scatter& scatter, const Args& args) {
  const Term& base = scatter.base;
  DType dtype = base.value.dtype();
  const auto& name = args[4].as<std::string>();
  bool is_mean = name == "mean" && is_floating(dtype);
  require(dtype != DType::kBool && (is_mean || name == "sum" || name == "amax" || name == "amin"));
  const OpInfo& reduction = is_mean ? kSum : reduction_named(name);
  bool includes_self = args.keyword("include_self") != Arg(false);
  if (includes_self && !is_mean) return scatter.into(base, scatter.source, reduction);

  // Slices that share their indices are counted once.
  Shape sizes = base.value.sizes();
  for (int dim = 0; dim < base.value.rank(); ++dim) {
    if (dim != scatter.dim && scatter.index.size(dim) == 1 && scatter.source.size(dim) == sizes[dim]) sizes[dim] = 1;
  }
  Value zeros = full(base.b, sizes, 0, DType::kI64, base.value.device());
  Term counts = scatter.into(zeros, full(base.b, scatter.index.sizes(), 1, DType::kI64, base.value.device()), kSum);
  Term start = includes_self ? base : where(counts > 0, identity_of(reduction, dtype), base);
  if (!is_mean) return scatter.into(start, scatter.source, reduction);
  Term totals = scatter.into(start.wide(), base.of(scatter.source).wide(), kSum);
  Term mean = totals / (includes_self ? counts + 1 : counts(kMaximum, 1)).to(totals.value.dtype());
  return with_strides(base.b, mean.to(dtype), contiguous_strides(base.value.sizes()));
}

Value scatter_reduce(Builder& b, const Args& args) { return reduce_scattered(by_element(b, args), args); }

Value index_reduce(Builder& b, const Args& args) {
  require(args[4] != Arg("sum"));
  return reduce_scattered(by_slice(b, args, "IndexError"), args);
}

// (base, indices, values, accumulate). Without accumulation, PyTorch decides which of several values stays.
Value index_put(Builder& b, const Args& args) {
  const Value& base = args[0].tensor();
  const Value& values = args[2].tensor();
  require(args[3] == Arg(true) && values.dtype() == base.dtype() && values.device() == base.device());
  MergedIndex merged(b, base, args[1].tensors());
  require(base.numel() != 0 && merged.position.numel() != 0);
  // As in eager, the dimensions of the indices come first unless those that they select from are adjacent.
  int dim = merged.is_adjacent() ? merged.indexed.front() : 0;
  Dims order = merged.others;
  order.insert(order.begin() + dim, merged.indexed.begin(), merged.indexed.end());
  auto sizes_around = [&](const Shape& middle) {
    Shape sizes;
    for (int other : merged.others) sizes.push_back(base.size(other));
    sizes.insert(sizes.begin() + dim, middle.begin(), middle.end());
    return sizes;
  };
  Value arranged = permute(b, base, order);
  Value source =
      reshape(b, broadcast(b, values, sizes_around(merged.position.sizes())), sizes_around({merged.position.numel()}));
  Value result = b.emit_one(kScatterReduce, {reshape(b, arranged, sizes_around({extent(base, merged.indexed)})), dim,
                                             index_along(b, merged.position, dim, source.sizes()), source, kSum.name});
  result = permute(b, reshape(b, result, arranged.sizes()), inverse_permutation(order));
  return with_strides(b, result, preserved_strides(base.type()));
}

}  // namespace

void define_scatters(Registry& r) {
  r.computed("scatter.value", scatter_number);
  r.computed("scatter_add", scatter_add, by_pytorch_formula);
  r.computed("scatter_reduce.two", scatter_reduce, by_pytorch_formula);
  r.computed("index_add", index_add, by_pytorch_formula);
  r.computed("index_reduce", index_reduce, by_pytorch_formula);
  r.computed("index_put", index_put, by_pytorch_formula);
}

}  // namespace fulmen::ops
