#pragma once

#include "kernels/template.h"

namespace fulmen::kernels {

// Images here are [images, rows, columns, channels], and `taps` is a weight as float32 [rows, columns, channels].
// Each op takes two tensors, and then the convolution's stride, padding and dilation.
extern const OpInfo kDepthwise;               // (x, taps, ..., sizes)
extern const OpInfo kDepthwiseInputGradient;  // (cotangent, taps, ..., sizes)

// (x, cotangent, ..., sizes): parts whose sum over the first dimension is the gradient of the taps.
extern const OpInfo kDepthwiseTapGradients;

// (x, window, ..., sizes): each pixel of the result is a window of `x`, in the order [channels, rows, columns].
extern const OpInfo kUnfold;
inline constexpr int64_t kMostUnfoldedTaps = 16;

// On CUDA, makes those ops of depthwise convolutions whose channels are last, and of their gradients. In inference it
// also makes matmuls of the convolutions whose windows tile the image, so that they can take epilogues, and of those
// with few pixels. An image with very few channels gets more.
Trace open_convolutions(const Trace& trace, const Options& options);

}  // namespace fulmen::kernels
