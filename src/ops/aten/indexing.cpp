#include "ops/aten/indexing.h"

#include <algorithm>

#include "ops/aten/registry.h"

namespace fulmen::ops {
namespace {

// Replaces dimension `dim` of `x` by the dimensions of `index`.
Value take_along(Builder& b, const Value& x, int dim, const Value& index) {
  Shape flat = x.sizes();
  flat[dim] = index.numel();
  Value taken = b.emit_one(prims::kGather, {x, dim, index_along(b, index, dim, flat)});
  Shape sizes = x.sizes();
  sizes.insert(sizes.erase(sizes.begin() + dim), index.sizes().begin(), index.sizes().end());
  return reshape(b, taken, sizes);
}

Value embedding(Builder& b, const Args& args) {
  const Value& table = args[0].tensor();
  require(table.rank() == 2 && args[4] != Arg(true));
  return take_along(b, table, 0, checked_index(b, args[1].tensor(), table.size(0), "IndexError"));
}

void embedding_derivative(Backward& d) {
  d.give(d[0], [&] {
    const Args& args = d.op.args;
    return d.builder.emit_one(aten("embedding_dense_backward"),
                              {d.grad(), d[1], d[0].tensor().size(0), args.get(2, -1), args.get(3, false)});
  });
}

TensorType embedding_gradient_type(const Args& args) {
  const Value& grad = args[0].tensor();
  require(grad.rank() > 0);
  return contiguous_type(grad.dtype(), grad.device(), {args[2].as<Expr>(), grad.size(-1)});
}

Value index_select(Builder& b, const Args& args) {
  const Value& x = args[0].tensor();
  int dim = dimension(args[1], x.rank());
  require(args[2].tensor().rank() == 1);
  // Eager reports a bad index differently along the first dimension.
  return take_along(b, x, dim,
                    checked_index(b, args[2].tensor(), x.size(dim), dim == 0 ? "IndexError" : "RuntimeError"));
}

Value gather(Builder& b, const Args& args) {
  Value x = args[0].tensor();
  const Value& index = args[2].tensor();
  int dim = dimension(args[1], x.rank());
  require(index.rank() == x.rank() && args.keyword("sparse_grad") != Arg(true));
  for (int other = 0; other < x.rank(); ++other) {
    if (other == dim) continue;
    require(index.size(other) <= x.size(other));
    x = slice(b, x, other, 0, index.size(other));
  }
  // An index that is expanded stays so, which shows that whole rows are gathered.
  Value distinct = index;
  for (int each = 0; each < x.rank(); ++each) {
    const Expr& size = index.size(each);
    if (index.strides()[each] == 0 && size.is_constant() && size.value() > 1) distinct = slice(b, distinct, each, 0, 1);
  }
  Value checked = checked_index(b, distinct, x.size(dim), "RuntimeError");
  return b.emit_one(prims::kGather, {x, dim, distinct == index ? checked : broadcast(b, checked, index.sizes())});
}

// Eager iterates over `x`, with no steps along the indices' dimensions, and over each index.
Shape indexed_strides(const Value& x, const Values& indices, const Dims& indexed, const Shape& sizes) {
  int first = indexed.front();
  int count = static_cast<int>(sizes.size() + indexed.size()) - x.rank();
  TensorType source{.sizes = sizes, .strides = x.strides()};
  auto place = source.strides.erase(source.strides.begin() + first, source.strides.begin() + indexed.back() + 1);
  source.strides.insert(place, count, 0);
  std::vector<TensorType> types = {source};
  for (int dim : indexed) {
    const Value& index = indices[dim];
    TensorType spread{.sizes = {sizes.begin() + first, sizes.begin() + first + count}, .strides = Shape(count, 0)};
    for (int back = 1; back <= index.rank(); ++back) {
      if (index.size(-back) == spread.sizes.end()[-back]) spread.strides.end()[-back] = index.strides().end()[-back];
    }
    Shape padded(sizes.size(), 1);
    std::ranges::copy(spread.sizes, padded.begin() + first);
    types.push_back({.sizes = padded, .strides = view_strides(spread, padded).value_or(contiguous_strides(padded))});
  }
  std::vector<const TensorType*> operands;
  for (const TensorType& type : types) operands.push_back(&type);
  return elementwise_strides(sizes, operands);
}

Value index(Builder& b, const Args& args) {
  Value x = args[0].tensor();
  Values indices = args[1].tensors();
  // Otherwise eager's result is not contiguous either.
  require(is_contiguous(x.type()));
  for (const Value& each : indices) require(!each || is_contiguous(each.type()));
  MergedIndex merged(b, x, indices);
  require(merged.is_adjacent());
  int dim = merged.indexed.front();
  Shape sizes;
  for (int other : merged.others) sizes.push_back(x.size(other));
  sizes.insert(sizes.begin() + dim, extent(x, merged.indexed));
  Value result = take_along(b, reshape(b, x, sizes), dim, merged.position);
  return with_strides(b, result, indexed_strides(x, indices, merged.indexed, result.sizes()));
}

}  // namespace

Term checked_index(Builder& b, const Value& index, const Expr& size, const char* error, bool wraps) {
  require((index.dtype() == DType::kI64 || index.dtype() == DType::kI32) && size != 0);
  // A bad index reads element 0, which must be there unless the indices run out together with the elements.
  require(std::ranges::count(index.sizes(), size) > 0 || size > 0);
  Term wide = Term{b, index}.to(DType::kI64);
  return wide.of(b.emit_one(prims::kCheckIndex, {wraps ? where(wide < 0, wide + size, wide) : wide, size, error}));
}

MergedIndex::MergedIndex(Builder& b, const Value& x, const Values& indices) {
  require(indices.size() <= x.sizes().size());
  for (int dim = 0; dim < x.rank(); ++dim) {
    bool is_indexed = dim < static_cast<int>(indices.size()) && indices[dim];
    (is_indexed ? indexed : others).push_back(dim);
    if (!is_indexed) continue;
    require(indices[dim].device() == x.device());
    Term checked = checked_index(b, indices[dim], x.size(dim), "IndexError", true);
    position = position ? checked.of(position) * x.size(dim) + checked : checked;
  }
  require(!indexed.empty());
}

Value index_along(Builder& b, const Value& index, int dim, const Shape& sizes) {
  Shape line(sizes.size(), 1);
  line[dim] = index.numel();
  return broadcast(b, reshape(b, index, line), sizes);
}

void define_indexing(Registry& r) {
  r.computed("embedding", embedding, embedding_derivative);
  r.library("embedding_dense_backward", embedding_gradient_type);
  r.computed("index_select", index_select, by_pytorch_formula);
  r.computed("gather", gather, by_pytorch_formula);
  r.computed("index.Tensor", index, by_pytorch_formula);
}

}  // namespace fulmen::ops
