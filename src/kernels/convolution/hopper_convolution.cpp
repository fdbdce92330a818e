// A dense convolution with its channels last is a matmul whose rows TMA gathers from the image (implicit GEMM).
#include <algorithm>
#include <cmath>

#include "kernels/hopper_matmul/hopper_matmul.h"
#include "kernels/hopper_matmul/tiling.h"
#include "ops/aten/registry.h"
#include "ops/convolution.h"
#include "ops/matmul.h"
#include "ops/tensor.h"
#include "symbolic/polynomial.h"

namespace fulmen::kernels {
namespace {

using ops::Convolution;

// What a tensor map for windows can hold.
constexpr int64_t kMostReach = 127;
constexpr int64_t kMostStride = 8;

constexpr int64_t kLeastMeasuredPixels = 64;
constexpr int64_t kLeastMeasuredFilters = 32;

// Fitted to cuDNN on an H100. It works on whole tiles, and loses about half of what its last wave leaves idle.
constexpr double kCudnnLaunch = 4;
constexpr double kCudnnShareOfPeak = 0.79;
constexpr double kCudnnShareOfBandwidth = 0.8;
constexpr int64_t kCudnnTileSide = 128;
constexpr int64_t kCudnnDepthOfStep = 32;

bool is_on_gpu(const Op& op) { return ops::is_convolution(op) && op.result().device().is_cuda(); }

double cudnn_time(const Site& site) {
  Convolution convolution(site.op().args);
  const Value& result = site.op().result();
  auto rounded = [](const Expr& size, int64_t unit) {
    return static_cast<double>(divide_up(guess(size), unit) * unit);
  };
  Expr pixels = result.size(0) * product({result.sizes().begin() + 2, result.sizes().end()});
  int64_t tiles = divide_up(guess(pixels), kCudnnTileSide) * divide_up(guess(result.size(1)), kCudnnTileSide);
  double elements =
      std::sqrt(rounded(tiles, 1) * rounded(tiles, site.target.gpu.multiprocessors)) * kCudnnTileSide * kCudnnTileSide;
  double depth = rounded(convolution.weight.size(1), kCudnnDepthOfStep) * rounded(product(convolution.window()), 1);
  double arithmetic = 2 * elements * depth / (site.target.gpu.flops * kCudnnShareOfPeak);
  return kCudnnLaunch + std::max(arithmetic, site.kernel_time() / kCudnnShareOfBandwidth);
}

ImageWindows windows_of(const Convolution& convolution, const Value& result) {
  const Value& x = convolution.x;
  ImageWindows windows{.images = x.size(0), .image_pitch = x.strides()[0]};
  for (int dim = 0; dim < 2; ++dim) {
    windows.axes.at(dim) = {x.size(2 + dim),
                            x.strides()[2 + dim],
                            result.size(2 + dim),
                            convolution.weight.size(2 + dim).value(),
                            convolution.stride[dim].value(),
                            convolution.padding[dim].value(),
                            convolution.dilation[dim].value()};
  }
  return windows;
}

// With few channels and no padding, a row of a window is read as one pixel. Such pixels overlap.
void join_taps(ImageWindows::Axis& columns, Expr& channels, const Value& weight) {
  bool is_one_stretch =
      columns.padding == 0 && columns.dilation == 1 && columns.pitch == channels && weight.strides()[3] == channels;
  if (!is_one_stretch || channels.value() % kPanelSide == 0) return;
  channels = channels * columns.taps;
  columns = {columns.results, columns.pitch * columns.stride, columns.results, 1, 1, 0, 1};
}

// A dimension of size 1 may have any stride.
void settle_pitches(ImageWindows& windows, const Expr& channels) {
  auto& [rows, columns] = windows.axes;
  if (columns.size == 1) columns.pitch = divide_up(channels, kPanelSide) * kPanelSide;
  if (rows.size == 1) rows.pitch = columns.pitch * columns.size;
  if (windows.images == 1) windows.image_pitch = rows.pitch * rows.size;
}

bool is_aligned(const Expr& elements) { return content(elements) % ops::kHalfAlignment == 0; }

bool is_pitch(const Expr& elements) { return elements != 0 && is_aligned(elements); }

struct HopperConvolutionTemplate final : Template {
  HopperConvolutionTemplate() : Template("hopper_convolution", kKernel) {}

  bool handles(const Op& op) const override { return is_on_gpu(op); }

  Answer propose(const Site& site) const override {
    Convolution convolution(site.op().args);
    const Value& result = site.op().result();
    const Value& weight = convolution.weight;
    if (result.rank() != 4 || convolution.groups != 1 || convolution.bias || !convolution.is_plain(result))
      return Refusal{"it is not a plain, dense convolution in two dimensions"};
    const Node& image = site.graph[site.graph.find(convolution.x)];
    const Node& filters = site.graph[site.graph.find(weight)];
    TensorType wanted = result.type();
    wanted.strides = ops::channels_last_strides(wanted.sizes);
    if (convolution.x.strides()[1] != 1 || weight.strides()[1] != 1 || !same_layout(result.type(), wanted) ||
        is_symbolic(weight.type()) || !convolution.x.strides()[3].is_constant()) {
      return Refusal{"the channels are not last"};
    }
    ImageWindows windows = windows_of(convolution, result);
    auto& [rows, columns] = windows.axes;
    Expr channels = weight.size(1);
    join_taps(columns, channels, weight);
    settle_pitches(windows, channels);
    for (const ImageWindows::Axis& axis : windows.axes) {
      if (std::max(axis.padding, (axis.taps - 1) * axis.dilation) > kMostReach || axis.stride > kMostStride)
        return Refusal{"its window, padding or stride is too large for TMA"};
    }
    int64_t tap_pitch = weight.strides()[windows.taps() == 1 ? 0 : columns.taps == 1 ? 2 : 3].value();
    bool has_even_taps = rows.taps == 1 || weight.strides()[2] == tap_pitch * columns.taps;
    Shape pitches = {windows.image_pitch, rows.pitch, columns.pitch, weight.strides()[0], tap_pitch};
    if (!has_even_taps || !std::ranges::all_of(pitches, is_pitch) || !is_aligned(image.offset) ||
        !is_aligned(filters.offset)) {
      return Refusal{"an operand's pixels do not start at multiples of 16 bytes"};
    }
    Shape sizes = {ops::extent(result, {0, 2, 3}), result.size(1)};
    Product product{.position = site.position,
                    .terms = {{{{&image, {sizes[0], channels}, {columns.pitch, 1}}},
                               {{&filters, {sizes[1], channels}, {weight.strides()[0], 1}}, tap_pitch}}},
                    .result = {{&site.graph[site.graph.find(result)], sizes, {sizes[1], 1}}},
                    .windows = windows,
                    .library_time = cudnn_time(site)};
    if (std::optional<Refusal> refusal = limit_of(site, product)) return *refusal;
    if (!site.is_forced && (guess(sizes[0]) < kLeastMeasuredPixels || guess(sizes[1]) < kLeastMeasuredFilters))
      return Refusal{"it has not been measured with so few pixels or filters"};
    return propose_hopper(site, product);
  }
};

struct CudnnConvolutionTemplate final : Template {
  CudnnConvolutionTemplate() : Template("cudnn_convolution", kLibrary) {}

  bool handles(const Op& op) const override { return is_on_gpu(op); }
  Answer propose(const Site& site) const override { return Candidates{{.time = cudnn_time(site)}}; }
};

}  // namespace

const Template& hopper_convolution_template() {
  static const HopperConvolutionTemplate kTemplate;
  return kTemplate;
}

const Template& cudnn_convolution_template() {
  static const CudnnConvolutionTemplate kTemplate;
  return kTemplate;
}

}  // namespace fulmen::kernels
