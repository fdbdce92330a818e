#include <algorithm>

#include "ops/aten/registry.h"
#include "symbolic/assumptions.h"

namespace fulmen::ops {
namespace {

Value to_copy(Builder& b, const Args& args) {
  const Value& x = args[0].tensor();
  const Arg& dtype = args.keyword("dtype");
  const Arg& device = args.keyword("device");
  const Arg& layout = args.keyword("layout");
  require(device.is_none() || device == Arg(x.device()));
  require(layout.is_none() || layout.as<Foreign>().text == "torch.strided");
  require(args.keyword("pin_memory") != Arg(true) && (dtype.is_none() || is_basic(dtype.as<DType>())));
  return with_strides(b, dtype.is_none() ? x : convert(b, x, dtype.as<DType>()), strides_like(x.type(), args));
}

// `source` in the shape, dtype and layout of `x`. The gradient of `x` is zero, not absent.
Value assigned(Builder& b, const Value& x, const Arg& source) {
  require(source.is_tensor() ? source.tensor().device() == x.device() : fits(source, x.dtype()));
  Value value = source.is_tensor() ? convert(b, source.tensor(), x.dtype()) : full_like(b, x, source);
  return copy(b, broadcast(b, value, x.sizes()), preserved_strides(x.type()));
}

void assigned_derivative(Backward& d) {
  d.give(d[0], [&] { return full_like(d.builder, d[0].tensor(), 0); });
  d.give(d[1], [&] { return d.grad(); });
}

// In any layout.
Value join_parts(Builder& b, const Values& parts, const Arg& axis) {
  require(!parts.empty());
  DType dtype = parts[0].dtype();
  for (const Value& part : parts) {
    require(part.device() == parts[0].device());
    dtype = promote(dtype, part.dtype());
  }
  auto is_placeholder = [](const Value& part) { return part.sizes() == Shape{0}; };  // Allowed beside any shape.
  require(!std::ranges::all_of(parts, is_placeholder));
  const Value first = *std::ranges::find_if_not(parts, is_placeholder);
  int dim = dimension(axis, first.rank());
  Values filled;
  Shape sizes = first.sizes();
  for (const Value& part : parts) {
    if (is_placeholder(part)) continue;
    require(part.rank() == first.rank());
    sizes[dim] = part.size(dim);
    require(decide_equal(part.sizes(), sizes));
    if (part.size(dim) != 0) filled.push_back(convert(b, part, dtype));
  }
  require(!filled.empty());
  return filled.size() == 1 ? filled[0] : b.emit_one(prims::kCat, {filled, dim});
}

// Channels come last only if they do in every part.
Shape joined_strides(const Values& parts, const Shape& sizes) {
  Shape strides = suggested_strides(parts[0].type(), sizes);
  auto agrees = [&](const Value& part) { return suggested_strides(part.type(), sizes) == strides; };
  return std::ranges::all_of(parts, agrees) ? strides : contiguous_strides(sizes);
}

Value concatenate(Builder& b, const Values& parts, const Arg& axis) {
  Value result = join_parts(b, parts, axis);
  return with_strides(b, result, joined_strides(parts, result.sizes()));
}

void cat_derivative(Backward& d) {
  int dim = dimension(d.op.args.get(1, 0), d.result().rank());
  Expr start = 0;
  for (const Value& part : d[0].tensors()) {
    Expr length = part.numel() == 0 && part.rank() == 1 ? 0 : part.size(dim);
    d.give(part, [&] {
      return length == 0 ? full_like(d.builder, part, 0) : slice(d.builder, d.grad(), dim, start, length);
    });
    start = start + length;
  }
}

Value stack(Builder& b, const Args& args) {
  Values parts = args[0].tensors();
  require(!parts.empty());
  int dim = dimension(args.get(1, 0), parts[0].rank() + 1);
  const Shape sizes = parts[0].sizes();
  for (Value& part : parts) {
    require(decide_equal(part.sizes(), sizes) && part.numel() != 0);
    part = unsqueeze(b, part, {dim});
  }
  if (dim == std::ssize(sizes)) return concatenate(b, parts, dim);

  // PyTorch joins the parts as they are, and then splits that dimension.
  Value result = join_parts(b, parts, dim);
  Shape joined_sizes = sizes;
  joined_sizes[dim] = sizes[dim] * std::ssize(parts);
  TensorType joined{.sizes = joined_sizes, .strides = joined_strides(args[0].tensors(), joined_sizes)};
  std::optional<Shape> strides = view_strides(joined, result.sizes());
  if (!strides) throw Declined();
  return with_strides(b, result, *strides);
}

Value constant_pad(Builder& b, const Args& args) {
  Value x = args[0].tensor();
  Shape widths = args[1].shape();
  Arg number = args.get(2, 0);
  require(widths.size() % 2 == 0 && widths.size() <= 2 * x.sizes().size() && fits(number, x.dtype()));
  // Where it only cuts, eager keeps the layout.
  auto is_positive = [](const Expr& width) { return width > 0; };
  bool is_plain = x.strides() == contiguous_strides(x.sizes()) || widths == Shape(widths.size(), 0);
  require((x.numel() != 0 && is_plain) || std::ranges::any_of(widths, is_positive));
  auto cut = [](const Expr& width) { return width < 0 ? 0 - width : 0; };
  for (size_t pair = 0; pair < widths.size(); pair += 2) {
    int dim = x.rank() - 1 - static_cast<int>(pair / 2);
    Shape sizes = x.sizes();
    sizes[dim] = sizes[dim] + widths[pair] + widths[pair + 1];
    Expr cut_before = cut(widths[pair]);
    Expr kept = x.size(dim) - cut_before - cut(widths[pair + 1]);
    require(kept != 0 && kept >= 0);
    x = slice(b, x, dim, cut_before, kept);
    if (kept == sizes[dim]) continue;
    Value border = full(b, sizes, number, x.dtype(), x.device());
    x = b.emit_one(prims::kUpdateSlice, {border, x, dim, widths[pair] + cut_before, 1});
  }
  bool only_cuts = std::ranges::all_of(widths, [](const Expr& width) { return known_at_most(width, 0); });
  return with_strides(b, x,
                      only_cuts ? preserved_strides(x.type()) : suggested_strides(args[0].tensor().type(), x.sizes()));
}

Value repeat(Builder& b, const Args& args) {
  Shape counts = args[1].shape();
  int added = static_cast<int>(counts.size()) - args[0].tensor().rank();
  require(added >= 0);
  Value x = unsqueeze(b, args[0].tensor(), all_dims(added));
  Dims new_dims;
  Shape tiled;
  Shape sizes;
  for (int dim = 0; dim < x.rank(); ++dim) {
    require(counts[dim] >= 0);
    new_dims.push_back(2 * dim);
    tiled.insert(tiled.end(), {counts[dim], x.size(dim)});
    sizes.push_back(counts[dim] * x.size(dim));
  }
  return with_strides(b, reshape(b, broadcast(b, unsqueeze(b, x, new_dims), tiled), sizes), contiguous_strides(sizes));
}

Value flip(Builder& b, const Args& args) {
  Value x = args[0].tensor();
  require(!args[1].dims().empty() && x.numel() != 0);
  for (int dim : dimensions(args[1], x.rank())) {
    Value reversed = apply(b, prims::kSub, {x.size(dim) - 1, positions(b, x.sizes(), dim, x.device())});
    x = b.emit_one(prims::kGather, {x, dim, reversed});
  }
  return with_strides(b, x, preserved_strides(args[0].tensor().type()));
}

void flip_derivative(Backward& d) {
  d.give(d[0], [&] { return flip(d.builder, {d.grad(), d[1]}); });
}

Value roll(Builder& b, const Args& args) {
  const Value& input = args[0].tensor();
  Shape shifts = args[1].shape();
  Dims dims = args.get(2, Arg::List()).dims();
  require(input.numel() != 0 && is_contiguous(input.type()) && shifts.size() == std::max<size_t>(dims.size(), 1));
  Value x = dims.empty() ? reshape(b, input, {input.numel()}) : input;
  for (size_t i = 0; i < shifts.size(); ++i) {
    int dim = dims.empty() ? 0 : dimension(dims[i], x.rank());
    require(x.size(dim) > 0);
    bool is_short_way_back = known_less(shifts[i], 0) && known_at_most(0 - shifts[i], x.size(dim));
    Expr moved = is_short_way_back ? x.size(dim) + shifts[i] : floor_mod(shifts[i], x.size(dim));
    Expr kept = x.size(dim) - moved;
    x = concatenate(b, {slice(b, x, dim, kept, moved), slice(b, x, dim, 0, kept)}, dim);
  }
  if (!dims.empty() && !x.device().is_cuda()) return x;
  return with_strides(b, reshape(b, x, input.sizes()), contiguous_strides(input.sizes()));
}

// Moves `factor` squared channels into the height and width, or back.
Rule pixel_shuffle(bool is_inverse) {
  return [is_inverse](Builder& b, const Args& args) {
    const Value& x = args[0].tensor();
    int64_t factor = args[1].integer();
    require(x.rank() >= 3 && factor > 0 && is_contiguous(x.type()));
    require_channels_first(x);  // One channel can be last too.
    require(x.numel() > 0);     // Eager gives some empty results another shape.
    Shape sizes(x.sizes().begin(), x.sizes().end() - 3);
    Expr batch = product(sizes);
    Expr channels = is_inverse ? x.size(-3) : floor_div(floor_div(x.size(-3), factor), factor);
    Expr height = is_inverse ? floor_div(x.size(-2), factor) : x.size(-2);
    Expr width = is_inverse ? floor_div(x.size(-1), factor) : x.size(-1);
    require(is_inverse ? decide_equal(height * factor, x.size(-2)) && decide_equal(width * factor, x.size(-1))
                       : decide_equal(channels * factor * factor, x.size(-3)));
    Value moved = is_inverse
                      ? permute(b, reshape(b, x, {batch, channels, height, factor, width, factor}), {0, 1, 3, 5, 2, 4})
                      : permute(b, reshape(b, x, {batch, channels, factor, factor, height, width}), {0, 1, 4, 2, 5, 3});
    Shape image = is_inverse ? Shape{channels * factor * factor, height, width}
                             : Shape{channels, height * factor, width * factor};
    sizes.insert(sizes.end(), image.begin(), image.end());
    return with_strides(b, reshape(b, moved, sizes), contiguous_strides(sizes));
  };
}

Rule triangle(const OpInfo& keeps) {
  return [&keeps](Builder& b, const Args& args) {
    const Value& x = args[0].tensor();
    require(x.rank() >= 2);
    Term row{b, positions(b, x.sizes(), x.rank() - 2, x.device())};
    Term diagonal = row.of(positions(b, x.sizes(), x.rank() - 1, x.device())) - row;
    return with_strides(b, where(diagonal(keeps, args.get(1, 0)), x, 0), contiguous_strides(x.sizes()));
  };
}

}  // namespace

void define_copies(Registry& r) {
  r.computed("clone _to_copy", to_copy);
  r.computed(
      "copy fill.Scalar", [](Builder& b, const Args& args) { return assigned(b, args[0].tensor(), args[1]); },
      assigned_derivative);
  r.computed(
      "fill.Tensor",
      [](Builder& b, const Args& args) {
        require(args[1].tensor().rank() == 0);
        return assigned(b, args[0].tensor(), args[1]);
      },
      assigned_derivative);
  r.computed(
      "zero", [](Builder& b, const Args& args) { return assigned(b, args[0].tensor(), 0); }, assigned_derivative);
  r.computed(
      "cat", [](Builder& b, const Args& args) { return concatenate(b, args[0].tensors(), args.get(1, 0)); },
      cat_derivative);
  r.computed("stack", stack);
  r.computed("constant_pad_nd", constant_pad);
  r.computed("repeat", repeat);
  r.computed("flip", flip, flip_derivative);
  r.computed("roll", roll);
  r.computed("pixel_shuffle", pixel_shuffle(false));
  r.computed("pixel_unshuffle", pixel_shuffle(true));
  r.computed("tril", triangle(prims::kLe));
  r.computed("triu", triangle(prims::kGe));
}

}  // namespace fulmen::ops
