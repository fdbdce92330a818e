// Padding, pooling and upsampling over the last one, two or three dimensions.
#include "ops/aten/registry.h"
#include "ops/aten/sliding_windows.h"
#include "symbolic/assumptions.h"

namespace fulmen::ops {
namespace {

using namespace prims;

// A window is unrolled, so larger ones are left to PyTorch.
constexpr int64_t kMaxWindowElements = 16;

// Eager finds a source pixel with a float product, which is exact only up to here.
constexpr int64_t kMaxUpsampledLength = 1 << 22;

using Window = std::vector<int64_t>;

// Floating-point, with channels before the spatial dimensions, and perhaps a batch before those.
const Value& image(const Arg& operand, int spatial) {
  const Value& x = operand.tensor();
  require(is_floating(x.dtype()) && (x.rank() == spatial + 1 || x.rank() == spatial + 2) && x.numel() > 0);
  return x;
}

Value in_layout_of(const Value& x, const Term& result, DType dtype) {
  return with_strides(result.b, result.to(dtype), suggested_strides(x.type(), result.value.sizes()));
}

// (x, widths), with the widths in pairs from the last dimension on. The border reflects, or else repeats the edge.
Rule pad_with_edges(int spatial, bool reflects) {
  return [spatial, reflects](Builder& b, const Args& args) {
    Value x = image(args[0], spatial);
    Shape widths = args[1].shape();
    require(std::ssize(widths) == 2 * int64_t{spatial});
    require_channels_first(x);
    int dim = x.rank() - 1;
    for (auto pair = widths.begin(); pair != widths.end(); pair += 2, --dim) {
      Expr last = x.size(dim) - 1;
      require(pair[0] >= 0 && pair[1] >= 0 && (!reflects || (pair[0] <= last && pair[1] <= last)));
      if (pair[0] == 0 && pair[1] == 0) continue;
      Shape sizes = x.sizes();
      sizes[dim] = sizes[dim] + pair[0] + pair[1];
      Term place = Term{b, positions(b, sizes, dim, x.device())} - pair[0];
      Term source = reflects ? -(place(kAbs) - last)(kAbs) + last : place(kMaximum, 0)(kMinimum, last);
      x = b.emit_one(kGather, {x, dim, source});
    }
    return with_strides(b, x, contiguous_strides(x.sizes()));
  };
}

// The window that tiles the last dimensions of `fine` to give those of `coarse`.
Window window_between(const Shape& fine, const Shape& coarse, int spatial) {
  require(std::ssize(fine) >= spatial && std::ssize(coarse) >= spatial);
  Window window;
  int64_t elements = 1;
  for (int back = spatial; back > 0; --back) {
    int64_t length = current_value(fine.end()[-back]);
    int64_t count = current_value(coarse.end()[-back]);
    require(count > 0 && length >= count && length % count == 0 && length / count <= kMaxWindowElements / elements);
    // PyTorch takes sizes that divide only by chance, since a guard would recompile for the others.
    require(fine.end()[-back] == coarse.end()[-back] * (length / count));
    elements *= window.emplace_back(length / count);
  }
  return window;
}

// One strided view for each place in the window, in row-major order.
Values places_in_windows(Builder& b, const Value& x, const Window& window) {
  Values views = {x};
  int dim = x.rank() - static_cast<int>(window.size());
  for (int64_t length : window) {
    Values finer;
    for (const Value& view : views) {
      for (int64_t place = 0; place < length; ++place) {
        finer.push_back(slice(b, view, dim, place, floor_div(x.size(dim), length), length));
      }
    }
    views = finer;
    ++dim;
  }
  return views;
}

Term window_sums(Builder& b, const Value& x, const Window& window) {
  Value total;
  for (const Value& place : places_in_windows(b, x, window)) {
    Term element = Term{b, place}.wide();
    total = total ? element.of(total) + element : element;
  }
  return {b, total};
}

// Each element repeated over a window.
Term enlarged(Builder& b, const Value& x, const Window& window) {
  int dim = x.rank() - static_cast<int>(window.size());
  Shape tiled(x.sizes().begin(), x.sizes().begin() + dim);
  Shape sizes = tiled;
  Dims added;
  for (int64_t length : window) {
    tiled.insert(tiled.end(), {x.size(dim), length});
    added.push_back(static_cast<int>(tiled.size()) - 1);
    sizes.push_back(x.size(dim++) * length);
  }
  return {b, reshape(b, broadcast(b, unsqueeze(b, x, added), tiled), sizes)};
}

int64_t elements_in(const Window& window) { return product(Shape(window.begin(), window.end())).value(); }

// (x, sizes, scales...), for whole factors, with which both kinds of nearest neighbour agree.
Rule upsample(int spatial) {
  return [spatial](Builder& b, const Args& args) {
    const Value& x = image(args[0], spatial);
    Shape sizes = args[1].shape();
    require(x.rank() == spatial + 2 && std::ssize(sizes) == spatial);
    Window window = window_between(sizes, x.sizes(), spatial);
    for (int i = 0; i < spatial; ++i) {
      auto factor = static_cast<double>(window[i]);
      bool is_rounded_down = static_cast<float>(1 / factor) * factor < 1;
      require(!is_rounded_down && args.get(2 + i, factor).number() == factor && sizes[i] <= kMaxUpsampledLength);
    }
    return in_layout_of(x, enlarged(b, x, window), x.dtype());
  };
}

Derivative upsample_derivative(int spatial) {
  return [spatial](Backward& d) {
    Window window = window_between(d.result().sizes(), d[0].tensor().sizes(), spatial);
    d.give(d[0], [&] { return window_sums(d.builder, d.grad(), window); });
  };
}

// The two pixels along one dimension between which each result lies, and the share of the second.
struct Neighbours {
  int dim;
  Value first, second, share;
};

Neighbours neighbours_along(Builder& b, const Value& x, int dim, const Expr& count, bool aligns, const Arg& factor) {
  require(x.size(dim).is_constant() && count.is_constant() && !factor.is_symbolic());
  int64_t length = x.size(dim).value();
  require(count != length && count > 1 && std::max(length, count.value()) <= kMaxUpsampledLength);
  auto ratio = [](int64_t from, int64_t to) { return static_cast<float>(from) / static_cast<float>(to); };
  bool is_given = !factor.is_none() && factor.number() > 0;
  double step = aligns     ? ratio(length - 1, count.value() - 1)
                : is_given ? static_cast<float>(1 / factor.number())
                           : ratio(length, count.value());
  Shape sizes(x.rank(), 1);
  sizes[dim] = count;
  Term index = Term{b, positions(b, sizes, dim, x.device())}.to(DType::kF32);
  Term place = aligns ? index * step : ((index + 0.5) * step - 0.5)(kMaximum, 0);
  Term first = place.to(DType::kI64)(kMinimum, length - 1);
  return {dim, first, (first + 1)(kMinimum, length - 1), place - first.to(DType::kF32)};
}

Term blend(Builder& b, const Value& x, std::span<const Neighbours> axes) {
  if (axes.empty()) return Term{b, x}.wide();
  const Neighbours& axis = axes.front();
  Shape sizes = x.sizes();
  sizes[axis.dim] = axis.first.size(axis.dim);
  auto at = [&](const Value& place) {
    return blend(b, b.emit_one(kGather, {x, axis.dim, broadcast(b, place, sizes)}), axes.subspan(1));
  };
  Term first = at(axis.first);
  Term share{b, broadcast(b, axis.share, first.value.sizes())};
  return first * (-share + 1) + at(axis.second) * share;
}

// (x, sizes, align_corners, scales...). On a CPU, PyTorch's kernels are faster than gathers.
Rule interpolate(int spatial) {
  return [spatial](Builder& b, const Args& args) {
    const Value& x = image(args[0], spatial);
    Shape sizes = args[1].shape();
    require(x.device().is_cuda() && x.dtype() != DType::kF64 && x.rank() == spatial + 2 &&
            std::ssize(sizes) == spatial);
    if (spatial != 2 || x.size(1) == 1) require_channels_first(x);
    std::vector<Neighbours> axes;
    for (int i = 0; i < spatial; ++i)
      axes.push_back(neighbours_along(b, x, 2 + i, sizes[i], args[2] == Arg(true), args[3 + i]));
    return in_layout_of(x, blend(b, x, axes), x.dtype());
  };
}

// An option with one number for all spatial dimensions, or one for each.
Shape for_each_dim(const Arg& option, int spatial, const Shape& fallback) {
  Shape values = option.is_none() ? Shape() : option.shape();
  if (values.size() == 1) values.resize(spatial, Expr(values[0]));
  require(values.empty() || std::ssize(values) == spatial);
  return values.empty() ? fallback : values;
}

const Value& pooled_image(const Arg& operand, int spatial) {
  const Value& x = image(operand, spatial);
  if (spatial == 3) require_channels_first(x);
  return x;
}

// Of (x, kernel, stride, padding), where the windows cover every element once.
Window tiling_window(const Args& args, int spatial) {
  const Value& x = pooled_image(args[0], spatial);
  Shape kernel = for_each_dim(args[1], spatial, {});
  Shape zeros(spatial, 0);
  require(!kernel.empty() && for_each_dim(args[2], spatial, kernel) == kernel);
  require(for_each_dim(args[3], spatial, zeros) == zeros);
  Shape counts;
  for (int i = 0; i < spatial; ++i) {
    int64_t length = kernel[i].value();
    require(length > 0 && current_value(x.size(i - spatial)) % length == 0);
    counts.push_back(floor_div(x.size(i - spatial), length));
  }
  return window_between(x.sizes(), counts, spatial);
}

// Of the same arguments. Empty if the windows lie side by side and cover the image, or may do so.
PoolingAxes sliding_axes(const Args& args, int spatial, const Arg& ceil_mode) {
  const Value& x = pooled_image(args[0], spatial);
  Shape kernel = for_each_dim(args[1], spatial, {});
  Shape stride = for_each_dim(args[2], spatial, kernel);
  Shape padding = for_each_dim(args[3], spatial, Shape(spatial, 0));
  require(!kernel.empty() && product(kernel).value() <= kMaxWindowElements);
  bool tiles = stride == kernel && padding == Shape(spatial, 0);
  for (int i = 0; i < spatial; ++i) {
    require(kernel[i] > 0);
    tiles &= !x.size(i - spatial).is_constant() || floor_mod(x.size(i - spatial), kernel[i]) == 0;
  }
  PoolingAxes axes;
  for (int i = 0; i < spatial && !tiles; ++i)
    axes.emplace_back(x.size(i - spatial), kernel[i].value(), stride[i].value(), padding[i].value(),
                      ceil_mode == Arg(true));
  return axes;
}

// A gradient reads each window from several neighbouring elements. Along memory, a CPU does that one element at a time.
bool has_slow_gradient(const Value& x, const PoolingAxes& axes) {
  return !x.device().is_cuda() && !axes.empty() && axes.back().stride > 1 && x.strides().back() == 1;
}

Value window_means(Builder& b, const Value& x, const Window& window) {
  return in_layout_of(x, window_sums(b, x, window) / elements_in(window), x.dtype());
}

// (x, kernel, stride, padding, ceil_mode, count_include_pad, divisor)
Rule average_pool(int spatial) {
  return [spatial](Builder& b, const Args& args) {
    const Value& x = args[0].tensor();
    require(args[6].is_none() && (spatial == 2 || x.device().is_cuda() || !is_half(x.dtype())));
    PoolingAxes axes = sliding_axes(args, spatial, args[4]);
    if (axes.empty()) return window_means(b, x, tiling_window(args, spatial));
    for (const PoolingAxis& axis : axes) require(spatial == 2 || axis.window <= axis.length);
    return in_layout_of(x, sliding_means(b, x, axes, args[5] != Arg(false)), x.dtype());
  };
}

Rule adaptive_average_pool(int spatial) {
  return [spatial](Builder& b, const Args& args) {
    const Value& x = pooled_image(args[0], spatial);
    require(std::ssize(args[1].shape()) == spatial);
    return window_means(b, x, window_between(x.sizes(), args[1].shape(), spatial));
  };
}

Derivative window_means_derivative(int spatial) {
  return [spatial](Backward& d) {
    Window window = window_between(d[0].tensor().sizes(), d.result().sizes(), spatial);
    Term share = Term{d.builder, d.grad()}.wide() / elements_in(window);
    d.give(d[0], [&] { return in_layout_of(d[0].tensor(), enlarged(d.builder, share, window), d.grad().dtype()); });
  };
}

Derivative average_pool_derivative(int spatial) {
  return [spatial](Backward& d) {
    PoolingAxes axes = sliding_axes(d.op.args, spatial, d[4]);
    if (axes.empty()) return window_means_derivative(spatial)(d);
    if (has_slow_gradient(d[0].tensor(), axes)) return by_pytorch_formula(d);
    d.give(d[0], [&] {
      Term gradient = sliding_means_gradient(d.builder, d.grad(), axes, d[5] != Arg(false));
      return in_layout_of(d[0].tensor(), gradient, d.grad().dtype());
    });
  };
}

// Each element's place within its own channel, as max pooling numbers them.
Value places_in_channel(Builder& b, const Value& x, int spatial) {
  Shape sizes(x.sizes().end() - spatial, x.sizes().end());
  return broadcast(b, reshape(b, b.emit_one(kIota, {product(sizes), x.device()}), sizes), x.sizes());
}

std::optional<SlidingMax> sliding_max(Builder& b, const Args& args, int spatial) {
  PoolingAxes axes = sliding_axes(args, spatial, args[5]);
  return axes.empty() ? std::nullopt : std::optional(SlidingMax(b, args[0].tensor(), axes));
}

// (x, kernel, stride, padding, dilation, ceil_mode). The first maximum wins, or the last NaN.
MultiRule max_pool(int spatial) {
  return [spatial](Builder& b, const Args& args) {
    const Value& x = args[0].tensor();
    Shape ones(spatial, 1);
    require(for_each_dim(args[4], spatial, ones) == ones);
    if (std::optional<SlidingMax> sliding = sliding_max(b, args, spatial))
      return Values{in_layout_of(x, {b, sliding->maxima()}, x.dtype()),
                    in_layout_of(x, {b, sliding->indices()}, DType::kI64)};
    Window window = tiling_window(args, spatial);
    Values elements = places_in_windows(b, x, window);
    Values places = places_in_windows(b, places_in_channel(b, x, spatial), window);
    Term best{b, elements[0]};
    Term best_place{b, places[0]};
    for (size_t i = 1; i < elements.size(); ++i) {
      Term wins = (best < elements[i]) | best.of(elements[i]).is_nan();
      best.value = where(wins, elements[i], best);
      best_place.value = where(wins, places[i], best_place);
    }
    return Values{in_layout_of(x, best, x.dtype()), in_layout_of(x, best_place, DType::kI64)};
  };
}

Derivative max_pool_derivative(int spatial) {
  return [spatial](Backward& d) {
    Builder& b = d.builder;
    const Value& x = d[0].tensor();
    if (std::optional<SlidingMax> sliding = sliding_max(b, d.op.args, spatial))
      return d.give(x, [&] { return in_layout_of(x, {b, sliding->gradient(d.grad())}, x.dtype()); });
    Window window = window_between(x.sizes(), d.result().sizes(), spatial);
    Term has_won = enlarged(b, d.op.results[1], window).eq(places_in_channel(b, x, spatial));
    d.give(x, [&] { return in_layout_of(x, where(has_won, enlarged(b, d.grad(), window), 0), x.dtype()); });
  };
}

Value channel_shuffle(Builder& b, const Args& args) {
  const Value& x = args[0].tensor();
  const Expr& groups = args[1].as<Expr>();
  require(x.rank() > 2 && groups > 0 && x.numel() > 0);
  require_channels_first(x);
  Shape sizes = x.sizes();
  sizes[1] = floor_div(x.size(1), groups);
  require(decide_equal(sizes[1] * groups, x.size(1)));
  sizes.insert(sizes.begin() + 1, groups);
  Value shuffled = reshape(b, transpose(b, reshape(b, x, sizes), 1, 2), x.sizes());
  return with_strides(b, shuffled, contiguous_strides(x.sizes()));
}

}  // namespace

void define_image_ops(Registry& r) {
  for (int n : {1, 2, 3}) {
    r.computed(cat("reflection_pad", n, "d"), pad_with_edges(n, true), by_pytorch_formula);
    r.computed(cat("replication_pad", n, "d"), pad_with_edges(n, false), by_pytorch_formula);
    r.computed(cat("upsample_nearest", n, "d _upsample_nearest_exact", n, "d"), upsample(n), upsample_derivative(n));
  }
  for (int n : {2, 3}) {
    r.computed(cat("avg_pool", n, "d"), average_pool(n), average_pool_derivative(n));
    r.computed(cat("_adaptive_avg_pool", n, "d"), adaptive_average_pool(n), window_means_derivative(n));
    r.computed_many(cat("max_pool", n, "d_with_indices"), max_pool(n), max_pool_derivative(n));
  }
  r.computed("upsample_linear1d", interpolate(1), by_pytorch_formula);
  r.computed("upsample_bilinear2d", interpolate(2), by_pytorch_formula);
  r.computed("channel_shuffle", channel_shuffle);
}

}  // namespace fulmen::ops
