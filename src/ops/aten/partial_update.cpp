// Ops that give a tensor with some of its elements replaced, and the diagonals that several of them select.
#include <algorithm>

#include "ops/aten/registry.h"
#include "ops/restride.h"
#include "symbolic/assumptions.h"

namespace fulmen::ops {
namespace {

using namespace prims;

// The dimensions of (x, offset, dim1, dim2), with those of the matrix last.
Dims matrix_last(const Args& args) {
  int rank = args[0].tensor().rank();
  Dims matrix = {dimension(args.get(2, 0), rank), dimension(args.get(3, 1), rank)};
  require(matrix[0] != matrix[1]);
  Dims order = all_dims(rank);
  std::erase_if(order, [&](int dim) { return std::ranges::count(matrix, dim) != 0; });
  order.insert(order.end(), matrix.begin(), matrix.end());
  return order;
}

// A strided slice of the flattened matrix, so the rows must follow each other in memory.
Value diagonal(Builder& b, const Args& args) {
  Value x = permute(b, args[0].tensor(), matrix_last(args));
  Expr offset = args.get(1, 0).as<Expr>();
  const Expr& columns = x.size(-1);
  Expr first_row = std::max(0 - offset, Expr(0));
  Expr first_column = first_row + offset;
  Expr length = std::min(x.size(-2) - first_row, columns - first_column);
  require(length > 0);
  Shape sizes(x.sizes().begin(), x.sizes().end() - 1);
  sizes.back() = sizes.back() * columns;
  Value flat = b.emit_one(kReshape, {x, sizes});
  Value elements = slice(b, flat, flat.rank() - 1, first_row * columns + first_column, length, columns + 1);
  Shape strides(x.strides().begin(), x.strides().end() - 1);
  strides.back() = strides.back() + x.strides().back();
  return elements.strides() == strides ? elements : restride_ones(b, elements, strides);
}

// The strides under which a view of the first argument can be taken.
Shape strides_for_view(std::string_view view, const Args& args) {
  const Value& x = args[0].tensor();
  return view == "diagonal" ? dense_strides(x.sizes(), matrix_last(args)) : preserved_strides(x.type());
}

Value diagonal_copy(Builder& b, Args args) {
  args.positional[0] = with_strides(b, args[0].tensor(), strides_for_view("diagonal", args));
  Value elements = diagonal(b, args);
  return copy(b, elements, contiguous_strides(elements.sizes()));
}

Value trace(Builder& b, const Args& args) {
  const Value& x = args[0].tensor();
  require(x.rank() == 2 && (x.dtype() == DType::kF32 || x.dtype() == DType::kF64));
  return b.emit_one(aten("sum"), {diagonal_copy(b, args)});
}

// The first of `args`, with `source` in place of the view of it that they select.
Value with_view_replaced(Builder& b, std::string_view view, Args args, const Value& source) {
  const Value base = args[0].tensor();
  require(is_dense(base.type()) && source.device() == base.device());
  args.positional[0] = copy(b, base, strides_for_view(view, args));
  Value target = b.emit_one(aten(view), args);
  require(decide_equal(target.sizes(), source.sizes()));
  b.emit(kWrite, {target, b.emit_one(aten("copy"), {target, source})});
  return with_strides(b, args[0].tensor(), base.strides());
}

Args selection(const Value& base, Args args) {
  args.positional.erase(args.positional.begin());
  args.positional[0] = base;
  return args;
}

// (base, source, the view's arguments...)
Rule scatter_into(const char* view) {
  return [view](Builder& b, const Args& args) {
    return with_view_replaced(b, view, selection(args[0].tensor(), args), args[1].tensor());
  };
}

// (grad, sizes, the view's arguments...)
Rule gradient_of(const char* view) {
  return [view](Builder& b, const Args& args) {
    const Value& grad = args[0].tensor();
    return with_view_replaced(b, view, selection(full(b, args[1].shape(), 0, grad.dtype(), grad.device()), args), grad);
  };
}

// (x, offset, dim1, dim2)
Value diag_embed(Builder& b, const Args& args) {
  const Value& x = args[0].tensor();
  require(x.rank() > 0);
  Expr offset = args.get(1, 0).as<Expr>();
  Arg first = args.get(2, -2);
  Arg second = args.get(3, -1);
  Shape sizes(x.sizes().begin(), x.sizes().end() - 1);
  for (int dim : dimensions(Arg::List{first, second}, x.rank() + 1)) {
    sizes.insert(sizes.begin() + dim, x.size(-1) + std::max(offset, 0 - offset));
  }
  return with_view_replaced(b, "diagonal", {full(b, sizes, 0, x.dtype(), x.device()), offset, first, second}, x);
}

}  // namespace

void define_partial_updates(Registry& r) {
  r.view("diagonal", diagonal);
  r.computed("diagonal_copy", diagonal_copy);
  r.computed("trace", trace);
  r.computed("diag_embed", diag_embed);
  r.computed("diagonal_scatter", scatter_into("diagonal"));
  r.computed("slice_scatter", scatter_into("slice.Tensor"));
  r.computed("select_scatter", scatter_into("select.int"));
  r.computed("diagonal_backward", gradient_of("diagonal"));
  r.computed("slice_backward", gradient_of("slice.Tensor"));
  r.computed("select_backward", gradient_of("select.int"));
}

}  // namespace fulmen::ops
