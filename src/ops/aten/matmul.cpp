#include "ops/aten/registry.h"
#include "ops/convolution.h"
#include "symbolic/assumptions.h"

namespace fulmen::ops {
namespace {

void require_alike(const Args& args) {
  Values operands = args.tensors();
  for (const Value& x : operands) {
    require(is_floating(x.dtype()) && x.dtype() == operands[0].dtype() && x.device() == operands[0].device());
  }
}

TensorType product_type(const Value& left, const Value& right, int rank) {
  require(left.rank() == rank && right.rank() == rank && decide_equal(left.size(-1), right.size(-2)));
  require(rank == 2 || decide_equal(left.size(0), right.size(0)));
  Shape sizes = left.sizes();
  sizes.back() = right.size(-1);
  return contiguous_type(left.dtype(), left.device(), sizes);
}

Value transposed(Builder& b, const Value& x) { return transpose(b, x, x.rank() - 2, x.rank() - 1); }

// left @ right, stored by columns if `like` is, so that a transposed weight's gradient needs no copy.
Value product_like(Builder& b, const Value& left, const Value& right, const Value& like) {
  const OpInfo& multiply = aten(left.rank() == 2 ? "mm" : "bmm");
  if (like.rank() > 2 || !is_by_columns(like)) return b.emit_one(multiply, {left, right});
  return transposed(b, b.emit_one(multiply, {transposed(b, right), transposed(b, left)}));
}

void give_factors(Backward& d, const Value& left, const Value& right) {
  Builder& b = d.builder;
  d.give(left, [&] { return product_like(b, d.grad(), transposed(b, right), left); });
  d.give(right, [&] { return product_like(b, transposed(b, left), d.grad(), right); });
}

TensorType addmm_type(const Args& args) {
  require_alike(args);
  require(args.keywords.empty());
  TensorType type = product_type(args[1].tensor(), args[2].tensor(), 2);
  require(broadcast_shape({args[0], Value("", type)}) == type.sizes);
  return type;
}

void addmm_derivative(Backward& d) {
  d.give(d[0], [&] { return d.grad(); });
  give_factors(d, d[1].tensor(), d[2].tensor());
}

TensorType linear_type(const Args& args) {
  require_alike(args);
  const Value& x = args[0].tensor();
  const Value& weight = args[1].tensor();
  require(x.rank() >= 1 && weight.rank() == 2 && decide_equal(x.size(-1), weight.size(1)));
  require(args[2].is_none() || decide_equal(args[2].tensor().sizes(), Shape{weight.size(0)}));
  Shape sizes = x.sizes();
  sizes.back() = weight.size(0);
  return contiguous_type(x.dtype(), x.device(), sizes);
}

void linear_derivative(Backward& d) {
  Builder& b = d.builder;
  const Value& x = d[0].tensor();
  const Value& weight = d[1].tensor();
  auto rows = [&](const Value& t) { return reshape(b, t, {extent(t, all_dims(t.rank() - 1)), t.size(-1)}); };
  Value g = rows(d.grad());
  d.give(x, [&] { return reshape(b, b.emit_one(aten("mm"), {g, weight}), x.sizes()); });
  d.give(weight, [&] { return product_like(b, transposed(b, g), rows(x), weight); });
  d.give(d[2], [&] { return g; });
}

// A convolution whose windows tile the image is a matrix product, which runs several times faster than cuDNN does on
// so few channels. In float32 the two follow different TF32 settings, so only half types are rewritten.
Value patch_convolution(Builder& b, const Args& args) {
  Convolution convolution(args);
  const Value& x = convolution.x;
  const Value& weight = convolution.weight;
  require(convolution.tiles_image() && is_half(x.dtype()) && is_contiguous(x.type()) && is_contiguous(weight.type()));
  require_channels_first(x);
  require(product(convolution.stride) > 1 && decide_equal(x.size(1), weight.size(1)));
  for (int dim : {2, 3})
    require(decide_equal(floor_div(x.size(dim), weight.size(dim)) * weight.size(dim), x.size(dim)) && x.size(dim) > 0);
  require(x.numel() != 0 && weight.numel() != 0);
  auto [patches, filters] = convolution.patches_and_filters(b);
  Value mixed = b.emit_one(aten("linear"), {patches, filters, args[2]});
  Value result = permute(b, mixed, {0, 3, 1, 2});
  return with_strides(b, result, contiguous_strides(result.sizes()));
}

}  // namespace

void define_matmuls(Registry& r) {
  for (int rank : {2, 3}) {
    auto shape = [rank](const Args& args) {
      require_alike(args);
      return product_type(args[0].tensor(), args[1].tensor(), rank);
    };
    r.library(rank == 2 ? "mm" : "bmm", shape, [](Backward& d) { give_factors(d, d[0].tensor(), d[1].tensor()); });
  }
  r.computed("convolution", patch_convolution);
  r.library("addmm", addmm_type, addmm_derivative);
  r.library("linear", linear_type, linear_derivative);
}

}  // namespace fulmen::ops
