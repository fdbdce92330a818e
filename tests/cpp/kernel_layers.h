#pragma once

#include "kernel_harness.h"

// The memory-bound parts of a transformer, in primitives. Each adds its inputs and outputs to a sketch.
namespace fulmen::testing::layers {

void softmax(Sketch& s, DType dtype, const Shape& sizes, int dim);
void residual_rms_norm(Sketch& s, DType dtype, const Expr& rows, int64_t width);
void residual_layer_norm(Sketch& s, DType dtype, const Expr& rows, int64_t width);
void rms_norm_backward(Sketch& s, DType dtype, const Expr& rows, int64_t width);
void rotary(Sketch& s, DType dtype, const Expr& batch, const Expr& length, int64_t heads, int64_t width);
void grown_cache(Sketch& s, DType dtype, const Expr& batch, const Expr& past, const Expr& added);
void gelu_backward_with_bias(Sketch& s, DType dtype, const Expr& rows, int64_t width);
void gelu(Sketch& s, DType dtype, const Shape& sizes);
void swiglu(Sketch& s, DType dtype, const Shape& sizes);
void swiglu_backward(Sketch& s, DType dtype, const Shape& sizes);
void cross_entropy(Sketch& s, DType dtype, const Expr& rows, int64_t classes);
void cross_entropy_backward(Sketch& s, DType dtype, const Expr& rows, int64_t classes);

}  // namespace fulmen::testing::layers
