#pragma once

#include <array>

#include "kernels/instance.h"

namespace fulmen::kernels {

// The windows of a convolution, on an image whose channels are last. A pitch is a stride in memory, in elements.
struct ImageWindows {
  struct Axis {
    Expr size, pitch, results;
    int64_t taps, stride, padding, dilation;

    void fields(Fields& f) { f(size, pitch, results, taps, stride, padding, dilation); }
  };
  Expr images, image_pitch;
  std::array<Axis, 2> axes;

  int64_t taps() const { return axes[0].taps * axes[1].taps; }
  void fields(Fields& f) { f(images, image_pitch, axes[0], axes[1]); }

  // The members of an `fm_windows` and of an `fm_image`, in braces.
  std::string windows_text(CudaWriter& out) const;
  std::string image_text(CudaWriter& out, const Window& image, const Expr& channels) const;
};

}  // namespace fulmen::kernels
