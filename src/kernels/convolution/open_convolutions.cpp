#include "kernels/convolution/open_convolutions.h"

#include <algorithm>

#include "kernels/convolution/depthwise_tiling.h"
#include "ops/convolution.h"
#include "ops/matmul.h"
#include "ops/tensor.h"
#include "passes/simplify/dce.h"
#include "passes/uses.h"

namespace fulmen::kernels {
namespace {

using ops::Convolution;

constexpr size_t kSizes = 5;
constexpr int64_t kLeastElementsToWiden = 1 << 20;

std::vector<TensorType> like_operand(const Args& args) {
  return {contiguous_type(args[0].tensor().dtype(), args[0].tensor().device(), args[kSizes].shape())};
}

bool has_channels_last(const Value& x) { return x.strides()[1] == 1; }

// A 1-D convolution becomes a 2-D one on a single row.
Shape in_two_dimensions(Shape numbers, int64_t for_rows) {
  if (numbers.size() == 1) numbers.insert(numbers.begin(), for_rows);
  return numbers;
}

Shape sizes_as_image(const Value& x) {
  Shape pixels = in_two_dimensions({x.sizes().begin() + 2, x.sizes().end()}, 1);
  return {x.size(0), pixels[0], pixels[1], x.size(1)};
}

Value as_image(Builder& b, const Value& x) {
  Value image = ops::permute(b, x.rank() == 3 ? ops::unsqueeze(b, x, {2}) : x, {0, 2, 3, 1});
  return has_channels_last(x) ? image : ops::copy(b, image, contiguous_strides(image.sizes()));
}

Value from_image(Builder& b, const Value& image, const Value& like) {
  return ops::reshape(b, ops::permute(b, image, {0, 3, 1, 2}), like.sizes());
}

class Opener {
 public:
  Opener(const Trace& trace, const Options& options) : rewriter_(trace), options_(options), uses_(trace) {}

  void visit(const OpRef& given) {
    bool is_forward = ops::is_convolution(*given);
    bool is_wanted = (is_forward || ops::is_convolution_gradient(*given)) && !given->results.empty() &&
                     given->result().device().is_cuda() && options_.enabled(given->result().device());
    if (!is_wanted) return rewriter_.keep(given);
    OpRef op = rewriter_.rebound(given);
    Convolution convolution = ops::convolution_of(*op);
    const Value& result = is_forward ? op->result() : op->args[0].tensor();
    if (!convolution.is_plain(result) || !has_channels_last(convolution.x)) return rewriter_.keep(given);
    Builder& b = rewriter_.at(*op);
    if (suits_template(convolution)) return is_forward ? convolve(b, convolution, result) : differentiate(b, *op);
    if (!is_forward) return rewriter_.keep(given);
    if (is_matmul(convolution, result)) {
      auto [patches, filters] = convolution.patches_and_filters(b);
      return give(b, result, from_image(b, ops::matmul(b, patches, filters, convolution.bias, true), result));
    }
    if (Value weight = weight_to_read_in_place(convolution, result))
      return multiply_patches(b, convolution, weight, result);
    if (has_thin_pixels(convolution, result)) return widen_pixels(b, *op, convolution);
    rewriter_.keep(given);
  }

  Trace finish() { return eliminate_dead_code(rewriter_.finish()); }

 private:
  bool is_matmul(const Convolution& convolution, const Value& result) const {
    auto is_aligned = [](const Expr& size) { return size.value() % ops::kHalfAlignment == 0; };
    auto fits = [&](int dim) { return result.size(dim) * convolution.stride[dim - 2] == convolution.x.size(dim); };
    // In training, cuDNN is as fast unless the channels are not aligned, as in the patches of a photograph.
    bool gains = options_.is_inference || !is_aligned(convolution.weight.size(1));
    return gains && is_half(result.dtype()) && convolution.tiles_image() && fits(2) && fits(3) &&
           has_channels_last(result) && is_aligned(convolution.weight.size(0)) &&
           is_aligned(convolution.weight.size(1) * product(convolution.stride)) &&
           (!convolution.bias || convolution.bias.dtype() == result.dtype());
  }

  static bool is_dense_in_half(const Convolution& convolution, const Value& result) {
    return is_half(result.dtype()) && result.rank() == 4 && convolution.groups == 1 && !convolution.bias &&
           has_channels_last(result) && convolution.weight.size(0).value() % ops::kHalfAlignment == 0;
  }

  // With fewer pixels than filters, the patches are less to copy than a weight whose channels come first.
  Value weight_to_read_in_place(const Convolution& convolution, const Value& result) const {
    const Op* copy = uses_.private_producer(convolution.weight);
    bool gains = copy != nullptr && copy->is(prims::kCopy) && is_contiguous(copy->args[0].tensor().type()) &&
                 guess(ops::extent(result, {0, 2, 3})) <= convolution.weight.size(0).value();
    bool is_possible = options_.allows("unfold") && is_dense_in_half(convolution, result) &&
                       convolution.x.size(1).value() % ops::kHalfAlignment == 0 &&
                       product(convolution.window()).value() <= kMostUnfoldedTaps;
    return gains && is_possible ? rewriter_.lookup(copy->args[0].tensor()) : Value();
  }

  void multiply_patches(Builder& b, const Convolution& convolution, const Value& weight, const Value& result) {
    Shape sizes = sizes_as_image(result);
    sizes.back() = ops::extent(weight, {1, 2, 3});
    Value patches = b.emit_one(kUnfold, {as_image(b, convolution.x), convolution.window(), convolution.stride,
                                         convolution.padding, convolution.dilation, sizes});
    Value filters = ops::reshape(b, weight, {weight.size(0), sizes.back()});
    give(b, result, from_image(b, ops::matmul(b, patches, filters, {}, true), result));
  }

  // Tensor cores cannot read the pixels of a photograph, which are not aligned.
  bool has_thin_pixels(const Convolution& convolution, const Value& result) const {
    return options_.target.gpu.has_tma && options_.allows("hopper_convolution") &&
           is_dense_in_half(convolution, result) && convolution.x.size(1).value() < ops::kHalfAlignment &&
           convolution.dilation[1] == 1 && guess(result.numel()) >= kLeastElementsToWiden &&
           !is_symbolic(result.type());
  }

  // Adds channels of zeros and writes out the padding at the sides, so that a row of a window is one aligned stretch.
  void widen_pixels(Builder& b, const Op& op, const Convolution& convolution) {
    const Value& x = convolution.x;
    const Value& weight = convolution.weight;
    int64_t channels = x.size(1).value() <= 4 && convolution.stride[1].value() % 2 == 0 ? 4 : ops::kHalfAlignment;
    auto widened = [&](const Value& tensor, const Expr& before, const Expr& columns) {
      Value image = ops::pad(b, ops::permute(b, tensor, {0, 2, 3, 1}), 3, 0, channels);
      image = ops::pad(b, image, 2, before,
                       divide_up(columns * channels, ops::kHalfAlignment) * (ops::kHalfAlignment / channels));
      image = ops::copy(b, image, contiguous_strides(image.sizes()));
      return ops::permute(b, ops::slice(b, image, 2, 0, columns), {0, 3, 1, 2});
    };
    Op again = op;
    again.args.positional[0] = widened(x, convolution.padding[1], x.size(3) + 2 * convolution.padding[1]);
    again.args.positional[1] = widened(weight, 0, weight.size(3));
    again.args.positional[4] = Shape{convolution.padding[0], 0};
    b.append(std::move(again));
  }

  bool suits_template(const Convolution& convolution) const {
    const Value& x = convolution.x;
    return options_.allows("depthwise") && convolution.is_depthwise() && x.rank() <= 4 &&
           (is_half(x.dtype()) || x.dtype() == DType::kF32) && stencil_of(convolution).is_supported();
  }

  static Stencil stencil_of(const Convolution& convolution) {
    return {convolution.x.dtype(), convolution.groups.value(), in_two_dimensions(convolution.window(), 1),
            with_geometry({}, {}, convolution, {})};
  }

  static Args with_geometry(const Value& first, const Value& second, const Convolution& convolution,
                            const Shape& sizes) {
    return {first,
            second,
            in_two_dimensions(convolution.stride, 1),
            in_two_dimensions(convolution.padding, 0),
            in_two_dimensions(convolution.dilation, 1),
            sizes};
  }

  static Shape sizes_of_taps(const Convolution& convolution) {
    Shape sizes = in_two_dimensions(convolution.window(), 1);
    sizes.push_back(convolution.groups);
    return sizes;
  }

  static Value taps_of(Builder& b, const Convolution& convolution) {
    Shape sizes = sizes_of_taps(convolution);
    Value taps = ops::permute(b, ops::reshape(b, convolution.weight, {sizes[2], sizes[0], sizes[1]}), {1, 2, 0});
    return ops::copy(b, ops::convert(b, taps, DType::kF32), contiguous_strides(sizes));
  }

  void give(Builder& b, const Value& result, const Value& value) {
    rewriter_.replace(result, ops::with_strides(b, ops::convert(b, value, result.dtype()), result.strides()));
  }

  void convolve(Builder& b, const Convolution& convolution, const Value& result) {
    Value x = as_image(b, convolution.x);
    Value image =
        b.emit_one(kDepthwise, with_geometry(x, taps_of(b, convolution), convolution, sizes_as_image(result)));
    if (convolution.bias) image = ops::apply(b, prims::kAdd, {image, ops::convert(b, convolution.bias, x.dtype())});
    give(b, result, from_image(b, image, result));
  }

  void differentiate(Builder& b, const Op& op) {
    Convolution convolution = ops::convolution_of(op);
    Value cotangent = as_image(b, op.args[0].tensor());
    Values results = op.results_by_position();
    results.resize(3);
    if (const Value& weight = results[1]) {
      Shape sizes = sizes_of_taps(convolution);
      int64_t pixels = guess(cotangent.size(0) * cotangent.size(1) * cotangent.size(2));
      sizes.insert(sizes.begin(), stencil_of(convolution).gradient_parts(pixels, options_.target.gpu));
      Value parts =
          b.emit_one(kDepthwiseTapGradients, with_geometry(as_image(b, convolution.x), cotangent, convolution, sizes));
      Value taps = ops::reduce(b, prims::kSum, parts, {0}, false);
      give(b, weight, ops::reshape(b, ops::permute(b, taps, {2, 0, 1}), weight.sizes()));
    }
    if (const Value& bias = results[2]) give(b, bias, ops::reduce(b, prims::kSum, cotangent, {0, 1, 2}, false));
    if (const Value& x = results[0]) {
      Args args = with_geometry(cotangent, taps_of(b, convolution), convolution, sizes_as_image(convolution.x));
      give(b, x, from_image(b, b.emit_one(kDepthwiseInputGradient, std::move(args)), x));
    }
  }

  Rewriter rewriter_;
  const Options& options_;
  SoleUses uses_;
};

}  // namespace

const OpInfo kUnfold = {.module = "prims", .name = "unfold_pixels", .shape = like_operand};
const OpInfo kDepthwise = {.module = "prims", .name = "depthwise", .shape = like_operand};
const OpInfo kDepthwiseInputGradient = {.module = "prims", .name = "depthwise_input_gradient", .shape = like_operand};
const OpInfo kDepthwiseTapGradients = {
    .module = "prims", .name = "depthwise_tap_gradients", .shape = [](const Args& args) {
      return std::vector{contiguous_type(DType::kF32, args[0].tensor().device(), args[kSizes].shape())};
    }};

Trace open_convolutions(const Trace& trace, const Options& options) {
  auto convolves = [](const OpRef& op) { return ops::is_convolution(*op) || ops::is_convolution_gradient(*op); };
  if (std::ranges::none_of(trace.ops, convolves)) return trace;
  Opener opener(trace, options);
  for (const OpRef& op : trace.ops) opener.visit(op);
  return opener.finish();
}

}  // namespace fulmen::kernels
