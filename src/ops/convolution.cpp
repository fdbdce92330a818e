#include "ops/convolution.h"

#include <algorithm>

#include "ops/tensor.h"

namespace fulmen::ops {
namespace {

// One number stands for all dimensions.
Shape for_each_dimension(const Arg& numbers, const Value& weight) {
  Shape given = numbers.shape();
  return given.size() == 1 ? Shape(std::max(weight.rank() - 2, 1), given[0]) : given;
}

}  // namespace

Convolution::Convolution(const Args& args)
    : x(args[0].tensor()),
      weight(args[1].tensor()),
      bias(args[2].tensor_or_none()),
      stride(for_each_dimension(args[3], weight)),
      padding(for_each_dimension(args[4], weight)),
      dilation(for_each_dimension(args[5], weight)),
      is_transposed(args[6] != Arg(false)),
      groups(args[8].as<Expr>()) {}

bool Convolution::is_plain(const Value& result) const {
  auto are_fixed = [](const Shape& numbers) { return std::ranges::all_of(numbers, &Expr::is_constant); };
  if (is_transposed || !are_fixed(weight.sizes()) || !are_fixed(stride) || !are_fixed(padding) || !are_fixed(dilation))
    return false;
  // The sizes of a result may have been extrapolated, and only PyTorch's call would show them to be wrong.
  for (int dim = 2; dim < result.rank(); ++dim) {
    Expr starts = x.size(dim) + 2 * padding[dim - 2] - (weight.size(dim) - 1) * dilation[dim - 2];
    if (result.size(dim) != steps_within(starts, stride[dim - 2])) return false;
  }
  return weight.numel() != 0 && result.numel() != 0 && weight.dtype() == x.dtype() && result.dtype() == x.dtype() &&
         x.size(1) == weight.size(1) * groups;
}

bool Convolution::is_depthwise() const { return !is_transposed && groups == x.size(1) && groups == weight.size(0); }

bool Convolution::tiles_image() const {
  return x.rank() == 4 && weight.rank() == 4 && !is_transposed && groups == 1 && padding == Shape{0, 0} &&
         dilation == Shape{1, 1} && stride == window();
}

std::pair<Value, Value> Convolution::patches_and_filters(Builder& b) const {
  Expr rows = floor_div(x.size(2), stride[0]);
  Expr columns = floor_div(x.size(3), stride[1]);
  Expr patch = x.size(1) * product(stride);
  // K follows the weight's order in memory, so that the weight needs no copy.
  bool has_channels_last = !is_contiguous(weight.type());
  Value tiles = reshape(b, x, {x.size(0), x.size(1), rows, stride[0], columns, stride[1]});
  Value patches = permute(b, tiles, has_channels_last ? Dims{0, 2, 4, 3, 5, 1} : Dims{0, 2, 4, 1, 3, 5});
  Value filters = has_channels_last ? permute(b, weight, {0, 2, 3, 1}) : weight;
  return {reshape(b, patches, {x.size(0), rows, columns, patch}), reshape(b, filters, {weight.size(0), patch})};
}

bool is_convolution(const Op& op) { return op.is(Family::kLibrary) && op.info->target == "aten::convolution"; }

bool is_convolution_gradient(const Op& op) { return op.info->target == "aten::convolution_backward"; }

// The gradient takes (cotangent, input, weight, bias_sizes), and then the same numbers.
Convolution convolution_of(const Op& op) {
  if (!is_convolution_gradient(op)) return Convolution(op.args);
  Args args = op.args;
  args.positional.erase(args.positional.begin());
  args.positional[2] = {};
  return Convolution(args);
}

}  // namespace fulmen::ops
