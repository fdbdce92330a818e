#include "ops/aten/sliding_windows.h"

#include <limits>
#include <utility>

namespace fulmen::ops {
namespace {

// Each axis has this many codes for the places along it.
constexpr int64_t kCodesOfAxis = 6;

// The most windows that one element is in.
int64_t overlap(const PoolingAxis& axis) { return (axis.window + axis.stride - 1) / axis.stride; }

// `x` from `start` on, in a dimension of `length` that is otherwise filled.
Value placed(Builder& b, const Value& x, int dim, int64_t start, int64_t length, const Arg& filling) {
  Value part = slice(b, x, dim, 0, std::min(x.size(dim).value(), length - start));
  if (part.size(dim) == length) return part;
  Shape sizes = x.sizes();
  sizes[dim] = length;
  Value border = copy(b, full(b, sizes, filling, x.dtype(), x.device()), dense_strides(sizes, memory_order(x.type())));
  return b.emit_one(prims::kUpdateSlice, {border, part, dim, start, 1});
}

// For each element along `dim` of the pooled tensor, the window that starts `back` windows before its last one.
Value spread(Builder& b, const Value& pooled, int dim, const PoolingAxis& axis, int64_t back) {
  int64_t count = (axis.padding + axis.length + axis.stride - 1) / axis.stride;
  Value shifted = unsqueeze(b, placed(b, pooled, dim, back, std::max(count, back + 1), 0), {dim + 1});
  Shape sizes = shifted.sizes();
  sizes[dim + 1] = axis.stride;
  Value repeated = broadcast(b, shifted, sizes);
  sizes[dim] = sizes[dim] * axis.stride;
  sizes.erase(sizes.begin() + dim + 1);
  return slice(b, reshape(b, repeated, sizes), dim, axis.padding, axis.length);
}

int dim_of(const Value& x, const PoolingAxes& axes, size_t axis) {
  return x.rank() - static_cast<int>(axes.size() - axis);
}

// The positions along one dimension, which broadcast over the others.
Term along(Builder& b, const Value& like, int dim, int64_t length) {
  Shape line(like.rank(), 1);
  line[dim] = length;
  return {b, positions(b, line, dim, like.device())};
}

// One strided view for each place in a window, in row-major order.
Values places_in_windows(Builder& b, const Value& x, const PoolingAxes& axes, const Arg& filling) {
  Value padded = x;
  for (size_t i = 0; i < axes.size(); ++i) {
    int64_t span = (axes[i].count - 1) * axes[i].stride + axes[i].window;
    padded = placed(b, padded, dim_of(x, axes, i), axes[i].padding, span, filling);
  }
  Values views = {padded};
  for (size_t i = 0; i < axes.size(); ++i) {
    for (const Value& view : std::exchange(views, {})) {
      for (int64_t place = 0; place < axes[i].window; ++place)
        views.push_back(slice(b, view, dim_of(x, axes, i), place, axes[i].count, axes[i].stride));
    }
  }
  return views;
}

// An element's place in the window that starts `back` windows before its last one. That may be beyond its end.
Term place_in_window(Builder& b, const Value& like, int dim, const PoolingAxis& axis, int64_t back) {
  return (along(b, like, dim, axis.length) + axis.padding)(prims::kFmod, axis.stride) + back * axis.stride;
}

// Divides by the elements of each window. Those beyond the padding never count.
Term divide_by_sizes(const Term& pooled, const PoolingAxes& axes, bool counts_padding) {
  int64_t fixed = 1;
  Value varying;
  for (size_t i = 0; i < axes.size(); ++i) {
    auto [length, window, stride, padding, count] = axes[i];
    int64_t first = counts_padding ? 0 : padding;
    int64_t end = length + 2 * padding - first;
    if (first == 0 && (count - 1) * stride + window <= end) {
      fixed *= window;
      continue;
    }
    Term start = along(pooled.b, pooled, dim_of(pooled, axes, i), count) * stride;
    Term inside = (start + window)(prims::kMinimum, end) - start(prims::kMaximum, first);
    varying = varying ? inside * varying : inside;
  }
  return varying ? pooled / (pooled.of(varying) * fixed).to(pooled.value.dtype()) : pooled / fixed;
}

}  // namespace

PoolingAxis::PoolingAxis(const Expr& size, int64_t window, int64_t stride, int64_t padding, bool rounds_up)
    : window(window), stride(stride), padding(padding) {
  require(size.is_constant() && window > 0 && stride > 0 && padding >= 0 && 2 * padding <= window);
  length = size.value();
  require(length + 2 * padding >= window);
  count = (length + 2 * padding - window + (rounds_up ? stride - 1 : 0)) / stride + 1;
  if ((count - 1) * stride >= length + padding) --count;
}

Term sliding_means(Builder& b, const Value& x, const PoolingAxes& axes, bool counts_padding) {
  Value total;
  for (const Value& place : places_in_windows(b, x, axes, 0)) {
    Term element = Term{b, place}.wide();
    total = total ? element.of(total) + element : element;
  }
  return divide_by_sizes({b, total}, axes, counts_padding);
}

Term sliding_means_gradient(Builder& b, const Value& cotangent, const PoolingAxes& axes, bool counts_padding) {
  Term total = divide_by_sizes(Term{b, cotangent}.wide(), axes, counts_padding);
  for (size_t i = 0; i < axes.size(); ++i) {
    int dim = dim_of(cotangent, axes, i);
    Value pooled = std::exchange(total.value, {});
    for (int64_t back = 0; back < overlap(axes[i]); ++back) {
      Term share{b, spread(b, pooled, dim, axes[i], back)};
      if ((back + 1) * axes[i].stride > axes[i].window)
        share.value = where(place_in_window(b, pooled, dim, axes[i], back) < axes[i].window, share, 0);
      total.value = total.value ? total + share : share;
    }
  }
  return total;
}

int64_t SlidingMax::code_unit(size_t axis) const {
  return axis + 1 == axes_.size() ? 1 : kCodesOfAxis * code_unit(axis + 1);
}

// The first maximum wins, or the last NaN.
SlidingMax::SlidingMax(Builder& b, const Value& x, PoolingAxes axes) : b_(b), x_(x), axes_(std::move(axes)) {
  for (const PoolingAxis& axis : axes_) require(overlap(axis) * axis.stride <= kCodesOfAxis);
  Values elements = places_in_windows(b, x, axes_, -std::numeric_limits<double>::infinity());
  std::vector<int64_t> codes = {0};
  Term first{b, full(b, {}, 0, DType::kI64, x.device())};  // The place of a window's first real element.
  for (size_t i = 0; i < axes_.size(); ++i) {
    for (int64_t code : std::exchange(codes, {})) {
      for (int64_t place = 0; place < axes_[i].window; ++place) codes.push_back(code + place * code_unit(i));
    }
    Term start = along(b, x, dim_of(x, axes_, i), axes_[i].count) * axes_[i].stride;
    first.value = first + (-start + axes_[i].padding)(prims::kMaximum, 0) * code_unit(i);
  }
  const Shape& sizes = elements[0].sizes();
  Term best{b, elements[0]};
  // With bytes among its floats, a CPU's vector would be longer than most lines of pixels.
  Term winner = first.to(x.device().is_cuda() ? DType::kU8 : DType::kI32);
  for (size_t i = 1; i < elements.size(); ++i) {
    Term wins = (best < elements[i]) | best.of(elements[i]).is_nan();
    best.value = where(wins, elements[i], best);
    winner.value = where(wins, codes[i], winner);
  }
  maxima_ = best;
  winners_ = with_strides(b, broadcast(b, winner, sizes), dense_strides(sizes, memory_order(x.type())));
}

Value SlidingMax::indices() const {
  Term code = Term{b_, winners_}.to(DType::kI64);
  Term index{b_, full(b_, {}, 0, DType::kI64, x_.device())};
  for (size_t i = 0; i < axes_.size(); ++i) {
    Term start = along(b_, x_, dim_of(x_, axes_, i), axes_[i].count) * axes_[i].stride - axes_[i].padding;
    index.value = index * axes_[i].length + start + (code / code_unit(i))(prims::kFmod, kCodesOfAxis);
  }
  return index;
}

Value SlidingMax::gradient(const Value& cotangent) const {
  // One for each of an element's windows.
  struct Share {
    Value cotangent, winner;
    Value own_code;
  };
  std::vector<Share> shares = {{cotangent, winners_, full(b_, {}, 0, DType::kI64, x_.device())}};
  for (size_t i = 0; i < axes_.size(); ++i) {
    int dim = dim_of(x_, axes_, i);
    const PoolingAxis& axis = axes_[i];
    for (const Share& share : std::exchange(shares, {})) {
      for (int64_t back = 0; back < overlap(axis); ++back) {
        auto of_window = [&](const Value& pooled) { return spread(b_, pooled, dim, axis, back); };
        shares.push_back({of_window(share.cotangent), of_window(share.winner),
                          place_in_window(b_, x_, dim, axis, back) * code_unit(i) + share.own_code});
      }
    }
  }
  Value total;
  for (const Share& share : shares) {
    Term has_won = Term{b_, share.own_code}.to(winners_.dtype()).eq(share.winner);
    Term part = where(has_won, share.cotangent, 0).wide();
    total = total ? (part + total).value : part.value;
  }
  return total;
}

}  // namespace fulmen::ops
