#include <algorithm>

#include "ops/aten/registry.h"

namespace fulmen::ops {
namespace {

Value view(Builder& b, const Args& args) {
  const Value& x = args[0].tensor();
  Shape sizes = args[1].shape();
  if (auto open = std::find(sizes.begin(), sizes.end(), -1); open != sizes.end()) {
    *open = 1;
    require(product(sizes) > 0);
    *open = floor_div(x.numel(), product(sizes));
  }
  for (const Expr& size : sizes) require(size >= 0);
  require(decide_view_strides(x.type(), sizes).has_value());
  return b.emit_one(prims::kReshape, {x, sizes});
}

Value permute_dims(Builder& b, const Args& args) {
  const Value& x = args[0].tensor();
  Dims dims;
  for (const Arg& dim : args[1].as<Arg::List>()) dims.push_back(dimension(dim, x.rank()));
  require(std::ranges::is_permutation(dims, all_dims(x.rank())));
  return permute(b, x, dims);
}

Value expand(Builder& b, const Args& args) {
  const Value& x = args[0].tensor();
  Shape sizes = args[1].shape();
  int added = static_cast<int>(sizes.size()) - x.rank();
  require(added >= 0);
  for (int dim = 0; dim < x.rank(); ++dim) {
    if (sizes[added + dim] == -1) sizes[added + dim] = x.size(dim);
  }
  return broadcast(b, x, sizes);
}

Value slice_range(Builder& b, const Args& args) {
  const Value& x = args[0].tensor();
  int dim = dimension(args.get(1, 0), x.rank());
  const Expr& size = x.size(dim);
  auto position = [&](const Arg& arg) {
    const Expr& index = arg.as<Expr>();
    return index < 0 ? std::max(index + size, Expr(0)) : std::min(index, size);
  };
  Expr start = position(args.get(2, 0));
  Expr end = std::max(position(args.get(3, size)), start);
  Expr step = args.get(4, 1).as<Expr>();
  require(step > 0 && step <= INT32_MAX);
  return slice(b, x, dim, start, floor_div(end - start + step - 1, step), step);
}

Value select_at(Builder& b, const Value& x, int dim, const Expr& index) {
  require(0 - x.size(dim) <= index && index < x.size(dim));
  return squeeze(b, slice(b, x, dim, index < 0 ? index + x.size(dim) : index, 1), {dim});
}

Value squeeze_ones(Builder& b, const Args& args) {
  const Value& x = args[0].tensor();
  if (args[1] == Arg(Arg::List())) return x;
  Dims dims = dimensions(args[1], x.rank());
  std::erase_if(dims, [&](int dim) { return x.size(dim) != 1; });
  return squeeze(b, x, dims);
}

Values split(Builder& b, const Args& args) {
  const Value& x = args[0].tensor();
  int dim = dimension(args.get(2, 0), x.rank());
  Shape lengths;
  if (args[1].is<Expr>()) {
    const Expr& most = args[1].as<Expr>();
    require(most > 0);
    for (Expr left = x.size(dim); left > 0 || lengths.empty(); left = left - most) {
      lengths.push_back(std::min(most, left));
    }
  } else {
    lengths = args[1].shape();
  }
  Values parts;
  Expr start = 0;
  for (const Expr& length : lengths) {
    require(length >= 0);
    parts.push_back(slice(b, x, dim, start, length));
    start = start + length;
  }
  require(start == x.size(dim));
  return parts;
}

Values unbind(Builder& b, const Args& args) {
  const Value& x = args[0].tensor();
  int dim = dimension(args.get(1, 0), x.rank());
  Values parts;
  for (int64_t index = 0; index < x.size(dim); ++index) parts.push_back(select_at(b, x, dim, index));
  return parts;
}

}  // namespace

void define_views(Registry& r) {
  r.view("view _unsafe_view _reshape_alias", view);
  r.view("permute", permute_dims);
  r.view("transpose.int", [](Builder& b, const Args& args) {
    const Value& x = args[0].tensor();
    return transpose(b, x, dimension(args[1], x.rank()), dimension(args[2], x.rank()));
  });
  r.view("t", [](Builder& b, const Args& args) {
    const Value& x = args[0].tensor();
    require(x.rank() <= 2);
    return x.rank() == 2 ? transpose(b, x, 0, 1) : x;
  });
  r.view("expand", expand);
  r.view("slice.Tensor", slice_range);
  r.view("select.int", [](Builder& b, const Args& args) {
    return select_at(b, args[0].tensor(), dimension(args[1], args[0].tensor().rank()), args[2].as<Expr>());
  });
  r.view("unsqueeze", [](Builder& b, const Args& args) {
    return unsqueeze(b, args[0].tensor(), {dimension(args[1], args[0].tensor().rank() + 1)});
  });
  r.view("squeeze squeeze.dim squeeze.dims", squeeze_ones);
  r.view("alias", [](Builder&, const Args& args) { return args[0].tensor(); });
  r.view("detach", [](Builder& b, const Args& args) { return b.emit_one(prims::kDetach, {args[0]}); });
  r.view_many("split.Tensor split_with_sizes unsafe_split.Tensor unsafe_split_with_sizes", split);
  r.view_many("unbind.int", unbind);
  r.copies_of_view(
      "view permute transpose.int t expand slice.Tensor select.int unsqueeze squeeze squeeze.dim "
      "squeeze.dims alias split.Tensor split_with_sizes unbind.int");
}

}  // namespace fulmen::ops
