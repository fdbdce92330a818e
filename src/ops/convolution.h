#pragma once

#include <optional>

#include "ir/builder.h"

namespace fulmen::ops {

// The arguments of `aten::convolution`, with a number for each dimension of the image.
struct Convolution {
  Value x, weight, bias;
  Shape stride, padding, dilation;
  bool is_transposed;
  Expr groups;

  // (input, weight, bias, stride, padding, dilation, transposed, output_padding, groups)
  explicit Convolution(const Args& args);

  Shape window() const { return {weight.sizes().begin() + 2, weight.sizes().end()}; }

  // Whether it is not transposed or empty, has one dtype and a fixed geometry, and gives a result of these sizes.
  bool is_plain(const Value& result) const;

  // Whether each channel of the result is made from the same channel of `x` alone.
  bool is_depthwise() const;

  // Whether it is 2-D, and its windows lie side by side and cover the image. It is then a matmul.
  bool tiles_image() const;

  // The operands of that matmul: the patches as [images, rows, columns, K], and the weight as [channels, K].
  std::pair<Value, Value> patches_and_filters(Builder& b) const;
};

bool is_convolution(const Op& op);
bool is_convolution_gradient(const Op& op);

// That of either kind of op. The second gives one without a bias.
Convolution convolution_of(const Op& op);

}  // namespace fulmen::ops
