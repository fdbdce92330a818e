#pragma once

#include <array>

#include "kernels/template.h"

// How the depthwise kernels divide their work. `cuda_depthwise.inc` explains the terms.
namespace fulmen::kernels {

inline constexpr int64_t kDepthwiseThreads = 128;

// One dimension of the image.
struct Axis {
  int64_t taps, stride, dilation, padding, spread = 1;

  // How many neighbouring sources so many results span.
  int64_t sources(int64_t results) const;

  void fields(Fields& f) { f(taps, stride, dilation, padding, spread); }
};

// The results that one thread makes at a time.
struct DepthwiseTile {
  int64_t rows, columns, lanes;
  int64_t resident_blocks = 2;
  double time = 0;

  std::string name() const { return cat(rows, "x", columns, "x", lanes); }
  void fields(Fields& f) { f(rows, columns, lanes, resident_blocks); }
};

struct Stencil {
  DType dtype = DType::kF32;
  int64_t channels = 0;
  std::array<Axis, 2> axes{};

  Stencil() = default;

  // `args` are those of one of the depthwise ops.
  Stencil(DType dtype, int64_t channels, const Shape& window, const Args& args);

  // The one that gives the input's gradient from the result's.
  Stencil transposed() const;

  int64_t taps() const { return axes[0].taps * axes[1].taps; }
  int64_t slab() const;  // Its channels.
  bool is_supported() const;

  // How many blocks share the pixels of one slab, for the gradient of the taps.
  int64_t gradient_parts(int64_t pixels, const Gpu& gpu) const;

  // For results of these sizes, or for the gradient of the taps from such a cotangent. The fastest comes first.
  std::vector<DepthwiseTile> tiles(const Shape& sizes, bool sums_pixels, const Gpu& gpu) const;

  void fields(Fields& f) { f(dtype, channels, axes[0], axes[1]); }
};

}  // namespace fulmen::kernels
