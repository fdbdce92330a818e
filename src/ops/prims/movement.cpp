#include "ops/backward.h"
#include "ops/tensor.h"
#include "symbolic/assumptions.h"

namespace fulmen::prims {
namespace {

using Types = std::vector<TensorType>;

OpInfo record(Family family, const char* name, Types (*shape)(const Args&), void (*derivative)(Backward&)) {
  return {.module = "prims", .name = name, .family = family, .shape = shape, .derivative = derivative};
}

int dim_of(const Arg& arg) { return static_cast<int>(arg.integer()); }

Types reshape_type(const Args& args) {
  TensorType type = args[0].tensor().type();
  Shape sizes = args[1].shape();
  require(product(sizes) == type.numel());
  std::optional<Shape> strides = view_strides(type, sizes);
  if (!strides) throw Declined();
  return {{type.dtype, type.device, sizes, *strides}};
}

void reshape_derivative(Backward& d) {
  d.give(d[0], [&] { return ops::reshape(d.builder, d.grad(), d[0].tensor().sizes()); });
}

Types permute_type(const Args& args) {
  const Value& x = args[0].tensor();
  TensorType type{x.dtype(), x.device()};
  for (int dim : args[1].dims()) {
    type.sizes.push_back(x.sizes()[dim]);
    type.strides.push_back(x.strides()[dim]);
  }
  return {type};
}

void permute_derivative(Backward& d) {
  d.give(d[0], [&] { return ops::permute(d.builder, d.grad(), ops::inverse_permutation(d[1].dims())); });
}

Types expand_type(const Args& args) {
  TensorType type = args[0].tensor().type();
  Shape sizes = args[1].shape();
  for (int dim = 0; dim < type.rank(); ++dim) {
    if (type.sizes[dim] == sizes[dim]) continue;
    require(type.sizes[dim] == 1 && !known_less(sizes[dim], 0));
    type.strides[dim] = 0;
  }
  type.sizes = sizes;
  return {type};
}

void expand_derivative(Backward& d) {
  d.give(d[0], [&] { return d.grad(); });
}

Types slice_type(const Args& args) {
  TensorType type = args[0].tensor().type();
  int dim = dim_of(args[1]);
  type.sizes[dim] = args[3].as<Expr>();
  type.strides[dim] = type.strides[dim] * args[4].as<Expr>();
  return {type};
}

void slice_derivative(Backward& d) {
  d.give(d[0], [&] {
    Value zeros = ops::full_like(d.builder, d[0].tensor(), 0);
    return d.builder.emit_one(kUpdateSlice, {zeros, d.grad(), d[1], d[2], d[4]});
  });
}

Types full_type(const Args& args) {
  for (const Expr& size : args[0].shape()) require(!known_less(size, 0));
  return {contiguous_type(args[2].as<DType>(), args[3].as<Device>(), args[0].shape())};
}

Types iota_type(const Args& args) { return {contiguous_type(DType::kI64, args[1].as<Device>(), {args[0].as<Expr>()})}; }

Types cat_type(const Args& args) {
  Values parts = args[0].tensors();
  int dim = dim_of(args[1]);
  Shape sizes = parts[0].sizes();
  Expr total = 0;
  for (const Value& part : parts) {
    require(part.rank() == parts[0].rank() && part.dtype() == parts[0].dtype() && part.device() == parts[0].device());
    sizes[dim] = part.size(dim);
    require(part.sizes() == sizes);
    total = total + part.size(dim);
  }
  sizes[dim] = total;
  return {contiguous_type(parts[0].dtype(), parts[0].device(), sizes)};
}

void cat_derivative(Backward& d) {
  int dim = dim_of(d[1]);
  Expr start = 0;
  for (const Value& part : d[0].tensors()) {
    d.give(part, [&] { return ops::slice(d.builder, d.grad(), dim, start, part.size(dim)); });
    start = start + part.size(dim);
  }
}

Types update_slice_type(const Args& args) {
  TensorType type = args[0].tensor().type();
  require(args[1].tensor().dtype() == type.dtype);
  type.strides = preserved_strides(type);
  return {type};
}

void update_slice_derivative(Backward& d) {
  const Value& source = d[1].tensor();
  int dim = dim_of(d[2]);
  d.give(d[0], [&] {
    return d.builder.emit_one(kUpdateSlice, {d.grad(), ops::full_like(d.builder, source, 0), d[2], d[3], d[4]});
  });
  d.give(source,
         [&] { return ops::slice(d.builder, d.grad(), dim, d[3].as<Expr>(), source.size(dim), d[4].as<Expr>()); });
}

Types gather_type(const Args& args) {
  const Value& x = args[0].tensor();
  const Value& index = args[2].tensor();
  require(index.dtype() == DType::kI64 && index.rank() == x.rank() && index.device() == x.device());
  return {contiguous_type(x.dtype(), x.device(), index.sizes())};
}

Types first_type(const Args& args) { return {args[0].tensor().type()}; }

void update_view_derivative(Backward& d) {
  d.give(d[0], [&] { return d.grad(); });
}

Types no_results(const Args& args) {
  require(args[0].tensor().sizes() == args[1].tensor().sizes() && args[0].tensor().dtype() == args[1].tensor().dtype());
  return {};
}

}  // namespace

const OpInfo kReshape = record(Family::kView, "reshape", reshape_type, reshape_derivative);
const OpInfo kPermute = record(Family::kView, "permute", permute_type, permute_derivative);
const OpInfo kExpand = record(Family::kView, "expand", expand_type, expand_derivative);
const OpInfo kSlice = record(Family::kView, "slice", slice_type, slice_derivative);
const OpInfo kDetach = record(Family::kView, "detach", first_type, nullptr);

const OpInfo kFull = record(Family::kMovement, "full", full_type, nullptr);
const OpInfo kIota = record(Family::kMovement, "iota", iota_type, nullptr);
const OpInfo kCat = record(Family::kMovement, "cat", cat_type, cat_derivative);
const OpInfo kUpdateSlice = record(Family::kMovement, "update_slice", update_slice_type, update_slice_derivative);
const OpInfo kGather = record(Family::kMovement, "gather", gather_type, by_pytorch_formula);

const OpInfo kWrite = {.module = "prims", .name = "write", .effects = kWrites, .shape = no_results};
const OpInfo kUpdateView = record(Family::kLibrary, "update_view", first_type, update_view_derivative);
const OpInfo kWriteView = {.module = "prims", .name = "write_view", .effects = kWrites, .shape = first_type};
const OpInfo kAfter = {.module = "prims", .name = "after", .effects = kWrites, .shape = first_type};

Expr view_offset(const Op& view) {
  return view.is(kSlice) ? view.args[2].as<Expr>() * view.args[0].tensor().strides()[dim_of(view.args[1])] : 0;
}

}  // namespace fulmen::prims
