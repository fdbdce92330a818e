#pragma once

#include "ops/tensor.h"

// Pooling whose windows do not simply tile the image.
namespace fulmen::ops {

// One of the last dimensions of an image, whose size is fixed. Its windows may overlap, or reach beyond the image.
struct PoolingAxis {
  int64_t length, window, stride, padding;
  int64_t count;  // Of windows.

  // Declines what eager refuses.
  PoolingAxis(const Expr& size, int64_t window, int64_t stride, int64_t padding, bool rounds_up);
};
using PoolingAxes = std::vector<PoolingAxis>;

// Average pooling, in a wide type, and the gradient of its operand.
Term sliding_means(Builder& b, const Value& x, const PoolingAxes& axes, bool counts_padding);
Term sliding_means_gradient(Builder& b, const Value& cotangent, const PoolingAxes& axes, bool counts_padding);

class SlidingMax {
 public:
  SlidingMax(Builder& b, const Value& x, PoolingAxes axes);

  const Value& maxima() const { return maxima_; }
  Value indices() const;  // As PyTorch numbers the elements of a channel.
  Value gradient(const Value& cotangent) const;

 private:
  int64_t code_unit(size_t axis) const;

  Builder& b_;
  Value x_;
  PoolingAxes axes_;
  Value maxima_;
  Value winners_;  // Each maximum's place in its window, which is all that backward needs.
};

}  // namespace fulmen::ops
