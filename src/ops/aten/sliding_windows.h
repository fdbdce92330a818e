#pragma once

#include "ops/tensor.h"

namespace fulmen::ops {

// Max pooling over the last dimensions, whose sizes are fixed, with windows that may overlap or reach into padding.
class SlidingMax {
 public:
  struct Axis {
    int64_t window, stride, padding;
  };

  SlidingMax(Builder& b, const Value& x, std::vector<Axis> axes);

  const Value& maxima() const { return maxima_; }
  Value indices() const;  // As PyTorch numbers the elements of a channel.
  Value gradient(const Value& cotangent) const;

 private:
  int dim_of(size_t axis) const { return x_.rank() - static_cast<int>(axes_.size() - axis); }
  int64_t code_unit(size_t axis) const;
  Term along(int dim, const Shape& sizes) const;

  Builder& b_;
  Value x_;
  std::vector<Axis> axes_;
  Value maxima_;
  Value winners_;  // Each maximum's place in its window, in one byte, which is all that backward needs.
};

}  // namespace fulmen::ops
