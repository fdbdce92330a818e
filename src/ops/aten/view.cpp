#include <algorithm>

#include "ops/aten/registry.h"
#include "ops/restride.h"
#include "symbolic/assumptions.h"
#include "symbolic/polynomial.h"

namespace fulmen::ops {
namespace {

// Whether a size is given as -1. Other negative ones decline.
bool is_left_open(const Expr& size) {
  if (size >= 0) return false;
  require(decide_equal(size, -1));
  return true;
}

// Divides one of `sizes` by `divisor`, if that is exact in every call.
bool cancel(Shape& sizes, const Expr& divisor) {
  return std::ranges::any_of(sizes, [&](Expr& size) {
    std::optional<Expr> quotient = polynomial_quotient(size, divisor);
    if (quotient) size = *quotient;
    return quotient.has_value();
  });
}

// Divides as few of the last sizes as this call allows by `divisor`, on condition that it is exact.
void divide_last(Shape& sizes, const Expr& divisor) {
  Expr joined = 1;
  for (; current_value(joined) % current_value(divisor) != 0; sizes.pop_back()) {
    require(!sizes.empty());
    joined = joined * sizes.back();
  }
  Expr quotient = current_value(joined) == current_value(divisor) ? 1 : floor_div(joined, divisor);
  require(decide_equal(quotient * divisor, joined));
  sizes.push_back(simplified(quotient));
}

// The size that is left for position `open`, where `sizes` has a 1.
Expr open_size(const Value& x, const Shape& sizes, size_t open) {
  for (const Expr& size : sizes) require(size > 0);
  if (auto whole = polynomial_quotient(simplified(x.numel()), simplified(product(sizes)))) return *whole;
  Shape left;
  for (const Expr& size : x.sizes()) left.push_back(simplified(size));
  Expr before = 1;
  Expr after = 1;
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    Expr& divisor = dim < open ? before : after;
    if (!cancel(left, simplified(sizes[dim]))) divisor = divisor * sizes[dim];
  }
  divide_last(left, after);
  std::ranges::reverse(left);
  divide_last(left, before);
  return product(left);
}

Value view(Builder& b, const Args& args) {
  const Value& x = args[0].tensor();
  Shape sizes = args[1].shape();
  if (auto open = std::ranges::find_if(sizes, is_left_open); open != sizes.end()) {
    *open = 1;
    *open = open_size(x, sizes, open - sizes.begin());
  }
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
  for (int dim = -added; dim < x.rank(); ++dim) {
    if (!is_left_open(sizes[added + dim])) continue;
    require(dim >= 0);
    sizes[added + dim] = x.size(dim);
  }
  Value result = broadcast(b, x, sizes);
  Shape strides = result.strides();
  for (int dim = added - 1; dim >= 0; --dim) {
    if (sizes[dim] == 1) strides[dim] = x.rank() == 0 ? 0 : sizes[dim + 1] * strides[dim + 1];
  }
  return strides == result.strides() ? result : restride_ones(b, result, strides);
}

Value slice_range(Builder& b, const Args& args) {
  const Value& x = args[0].tensor();
  int dim = dimension(args.get(1, 0), x.rank());
  const Expr& size = x.size(dim);
  auto position = [&](const Arg& arg) {
    const Expr& index = arg.as<Expr>();
    if (index.range().low >= kUnbounded) return size;
    if (index.range().high <= -kUnbounded) return Expr(0);
    return index < 0 ? std::max(index + size, Expr(0)) : std::min(index, size);
  };
  Expr start = args[2].is_none() || args[2] == Arg(0) ? 0 : position(args[2]);
  Expr end = args[3].is_none() || args[3] == Arg(size) ? size : position(args[3]);
  if (start != 0 && end != size) end = std::max(end, start);
  Expr step = args.get(4, 1).as<Expr>();
  require(step > 0 && step <= INT32_MAX);
  return slice(b, x, dim, start, steps_within(end - start, step), step);
}

Value select_at(Builder& b, const Value& x, int dim, const Expr& index) {
  Expr position = index < 0 ? index + x.size(dim) : index;
  require(0 <= position && position < x.size(dim));
  return squeeze(b, slice(b, x, dim, position, 1), {dim});
}

Value squeeze_ones(Builder& b, const Args& args) {
  const Value& x = args[0].tensor();
  if (args[1] == Arg(Arg::List())) return x;
  Dims dims = dimensions(args[1], x.rank());
  std::erase_if(dims, [&](int dim) { return !decide_equal(x.size(dim), 1); });
  return squeeze(b, x, dims);
}

Values split(Builder& b, const Args& args) {
  const Value& x = args[0].tensor();
  int dim = dimension(args.get(2, 0), x.rank());
  Shape lengths;
  if (args[1].is<Expr>()) {
    const Expr& most = args[1].as<Expr>();
    require(most > 0);
    Expr left = x.size(dim);
    for (; left > most; left = left - most) lengths.push_back(most);
    lengths.push_back(left);
  } else {
    lengths = args[1].shape();
    for (const Expr& length : lengths) require(length >= 0);
  }
  Values parts;
  Expr start = 0;
  for (const Expr& length : lengths) {
    parts.push_back(slice(b, x, dim, start, length));
    start = start + length;
  }
  require(decide_equal(start, x.size(dim)));
  return parts;
}

Values unbind(Builder& b, const Args& args) {
  const Value& x = args[0].tensor();
  int dim = dimension(args.get(1, 0), x.rank());
  Values parts;
  int64_t count = x.size(dim).value();
  for (int64_t index = 0; index < count; ++index) parts.push_back(select_at(b, x, dim, index));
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
