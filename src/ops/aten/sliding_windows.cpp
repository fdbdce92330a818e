#include "ops/aten/sliding_windows.h"

#include <limits>
#include <utility>

namespace fulmen::ops {
namespace {

// Each axis has this many codes for the places along it.
constexpr int64_t kCodesOfAxis = 6;

// The most windows that one element is in.
int64_t overlap(const SlidingMax::Axis& axis) { return (axis.window + axis.stride - 1) / axis.stride; }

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
Value spread(Builder& b, const Value& pooled, int dim, const SlidingMax::Axis& axis, int64_t back, int64_t length) {
  int64_t count = (axis.padding + length + axis.stride - 1) / axis.stride;
  Value shifted = unsqueeze(b, placed(b, pooled, dim, back, std::max(count, back + 1), 0), {dim + 1});
  Shape sizes = shifted.sizes();
  sizes[dim + 1] = axis.stride;
  Value repeated = broadcast(b, shifted, sizes);
  sizes[dim] = sizes[dim] * axis.stride;
  sizes.erase(sizes.begin() + dim + 1);
  return slice(b, reshape(b, repeated, sizes), dim, axis.padding, length);
}

}  // namespace

int64_t SlidingMax::code_unit(size_t axis) const {
  return axis + 1 == axes_.size() ? 1 : kCodesOfAxis * code_unit(axis + 1);
}

Term SlidingMax::along(int dim, const Shape& sizes) const {
  Shape line(sizes.size(), 1);
  line[dim] = sizes[dim];
  return {b_, positions(b_, line, dim, x_.device())};
}

// The first maximum wins, or the last NaN.
SlidingMax::SlidingMax(Builder& b, const Value& x, std::vector<Axis> axes) : b_(b), x_(x), axes_(std::move(axes)) {
  Value padded = x;
  Shape sizes = x.sizes();
  for (size_t i = 0; i < axes_.size(); ++i) {
    auto [window, stride, padding] = axes_[i];
    require(x.size(dim_of(i)).is_constant() && window > 0 && stride > 0 && padding >= 0 && 2 * padding <= window);
    int64_t length = x.size(dim_of(i)).value() + 2 * padding;
    require(length >= window && overlap(axes_[i]) * stride <= kCodesOfAxis);
    padded = placed(b, padded, dim_of(i), padding, length, -std::numeric_limits<double>::infinity());
    sizes[dim_of(i)] = (length - window) / stride + 1;
  }

  std::vector<std::pair<Value, int64_t>> candidates = {{padded, 0}};
  Term first{b, full(b, {}, 0, DType::kI64, x.device())};  // The place of a window's first real element.
  for (size_t i = 0; i < axes_.size(); ++i) {
    int dim = dim_of(i);
    for (const auto& [view, code] : std::exchange(candidates, {})) {
      for (int64_t place = 0; place < axes_[i].window; ++place)
        candidates.emplace_back(slice(b, view, dim, place, sizes[dim], axes_[i].stride), code + place * code_unit(i));
    }
    first.value = first + (along(dim, sizes) * -axes_[i].stride + axes_[i].padding)(prims::kMaximum, 0) * code_unit(i);
  }
  Term best{b, candidates[0].first};
  Term winner = first.to(DType::kU8);
  for (const auto& [element, code] : std::span(candidates).subspan(1)) {
    Term wins = (best < element) | best.of(element).is_nan();
    best.value = where(wins, element, best);
    winner.value = where(wins, code, winner);
  }
  maxima_ = best;
  winners_ = with_strides(b, broadcast(b, winner, sizes), dense_strides(sizes, memory_order(x.type())));
}

Value SlidingMax::indices() const {
  Term code = Term{b_, winners_}.to(DType::kI64);
  Term index{b_, full(b_, {}, 0, DType::kI64, x_.device())};
  for (size_t i = 0; i < axes_.size(); ++i) {
    Term start = along(dim_of(i), winners_.sizes()) * axes_[i].stride - axes_[i].padding;
    index.value = index * x_.size(dim_of(i)) + start + (code / code_unit(i))(prims::kFmod, kCodesOfAxis);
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
    int dim = dim_of(i);
    const Axis& axis = axes_[i];
    Term place = (along(dim, x_.sizes()) + axis.padding)(prims::kFmod, axis.stride);
    for (const Share& share : std::exchange(shares, {})) {
      for (int64_t back = 0; back < overlap(axis); ++back) {
        auto of_window = [&](const Value& pooled) { return spread(b_, pooled, dim, axis, back, x_.size(dim).value()); };
        shares.push_back({of_window(share.cotangent), of_window(share.winner),
                          (place + back * axis.stride) * code_unit(i) + share.own_code});
      }
    }
  }
  Value total;
  for (const Share& share : shares) {
    Term has_won = Term{b_, share.own_code}.to(DType::kU8).eq(share.winner);
    Term part = where(has_won, share.cotangent, 0).wide();
    total = total ? (part + total).value : part.value;
  }
  return total;
}

}  // namespace fulmen::ops
