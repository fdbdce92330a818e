#include "kernel_layers.h"

#include <numbers>

namespace fulmen::testing::layers {
namespace {

using ops::Term;

Term largest(const Term& x, int dim) { return x.of(ops::reduce(x.b, prims::kAmax, x, {dim}, true)); }
Term sigmoid(const Term& x) { return 1 / ((-x)(prims::kExp) + 1); }

Term targets(Sketch& s, const Expr& rows, int64_t classes) {
  Elements labels;
  for (int64_t row = 0; row < rows.estimate(); ++row) labels.push_back(static_cast<Number>(row * 7919 % classes));
  return s.input(DType::kI64, {rows, 1}, labels);
}

}  // namespace

void softmax(Sketch& s, DType dtype, const Shape& sizes, int dim) {
  Term x = s.input(dtype, sizes).wide();
  Term grown = (x - largest(x, dim))(prims::kExp);
  s.output((grown / grown.sum({dim})).to(dtype));
}

void residual_rms_norm(Sketch& s, DType dtype, const Expr& rows, int64_t width) {
  Term update = s.term(ops::reshape(s.b, s.input(dtype, {rows, width}), {2, floor_div(rows, 2), width}));
  Term sum = s.input(dtype, {2, floor_div(rows, 2), width}) + update;
  Term x = sum.wide();
  Term scale = ((x * x).mean({2}) + 1e-5)(prims::kRsqrt);
  s.output(sum);
  s.output(scale);
  s.output(s.input(dtype, {width}) * (x * scale).to(dtype));
}

void residual_layer_norm(Sketch& s, DType dtype, const Expr& rows, int64_t width) {
  Term update = s.input(dtype, {rows, width});
  Term sum = s.input(dtype, {rows, width}) + update;
  Term centred = sum.wide() - sum.wide().mean({1});
  Term normal = centred * ((centred * centred).mean({1}) + 1e-5)(prims::kRsqrt);
  Term weighted = normal * s.input(dtype, {width}).wide();
  s.output(sum);
  s.output((weighted + s.input(dtype, {width}).wide()).to(dtype));
}

void rms_norm_backward(Sketch& s, DType dtype, const Expr& rows, int64_t width) {
  Shape sizes = {2, floor_div(rows, 2), width};
  Term x = s.input(dtype, sizes).wide();
  Term scale = s.input(math_type(dtype), {2, floor_div(rows, 2), 1});
  Term first = s.input(dtype, sizes);
  Term g = first + s.input(dtype, sizes);
  Term weighted = (g * s.input(dtype, {width})).wide();
  Term slope = (weighted * x).sum({2}) * (scale * scale * scale) / width;
  s.output((weighted * scale - slope * x).to(dtype) + s.input(dtype, sizes));
  s.output((g * (x * scale).to(dtype)).sum({0, 1}).to(dtype));
}

void rotary(Sketch& s, DType dtype, const Expr& batch, const Expr& length, int64_t heads, int64_t width) {
  Value projected = s.input(dtype, {batch, length, heads * width});
  Term x = s.term(ops::transpose(s.b, ops::reshape(s.b, projected, {batch, length, heads, width}), 1, 2));
  Term cos = s.input(dtype, {1, 1, length, width});
  Term sin = s.input(dtype, {1, 1, length, width});
  Term upper = s.term(ops::slice(s.b, x, 3, width / 2, width / 2));
  Term rotated = s.term(s.b.emit_one(prims::kCat, {Values{-upper, ops::slice(s.b, x, 3, 0, width / 2)}, 3}));
  Term straight = x * cos;
  s.output(straight + rotated * sin);
}

void grown_cache(Sketch& s, DType dtype, const Expr& batch, const Expr& past, const Expr& added) {
  Value keys = ops::transpose(s.b, s.input(dtype, {batch, added, 8, 64}), 1, 2);
  s.output(s.b.emit_one(prims::kCat, {Values{s.input(dtype, {batch, 8, past, 64}), keys}, 2}));
}

void gelu_backward_with_bias(Sketch& s, DType dtype, const Expr& rows, int64_t width) {
  Term x = s.input(dtype, {rows, width}).wide();
  Term slope = ((x * (1 / std::numbers::sqrt2))(prims::kErf) + 1) * 0.5 + x * (x * x * -0.5)(prims::kExp)*0.39894228;
  Term g = (s.input(dtype, {rows, width}).wide() * slope).to(dtype);
  s.output(g);
  s.output(g.sum({0}).to(dtype));
}

void gelu(Sketch& s, DType dtype, const Shape& sizes) {
  Term x = s.input(dtype, sizes).wide();
  s.output((((x * (1 / std::numbers::sqrt2))(prims::kErf) + 1) * (x * 0.5)).to(dtype));
}

void swiglu(Sketch& s, DType dtype, const Shape& sizes) {
  Term gate = s.input(dtype, sizes).wide();
  s.output((gate / ((-gate)(prims::kExp) + 1)).to(dtype) * s.input(dtype, sizes));
}

void swiglu_backward(Sketch& s, DType dtype, const Shape& sizes) {
  Term gate = s.input(dtype, sizes).wide();
  Term up = s.input(dtype, sizes);
  Term g = s.input(dtype, sizes);
  Term opening = sigmoid(gate);
  s.output(g * (gate * opening).to(dtype));
  s.output(((g * up).wide() * opening * (gate * (1 - opening) + 1)).to(dtype));
}

void cross_entropy(Sketch& s, DType dtype, const Expr& rows, int64_t classes) {
  Term x = s.input(dtype, {rows, classes}).wide();
  Term top = largest(x, 1);
  Term shifted = x - top;
  Term log_total = shifted(prims::kExp).sum({1})(prims::kLog);
  Value index = s.b.emit_one(prims::kCheckIndex, {targets(s, rows, classes), classes, "IndexError"});
  s.output(top + log_total);
  s.output(-s.term(s.b.emit_one(prims::kGather, {shifted - log_total, 1, index})).mean({0, 1}));
}

void cross_entropy_backward(Sketch& s, DType dtype, const Expr& rows, int64_t classes) {
  Term x = s.input(dtype, {rows, classes}).wide();
  Term probability = (x - s.input(math_type(dtype), {rows, 1}))(prims::kExp);
  Term is_target = s.term(ops::positions(s.b, {rows, classes}, 1, s.device)).eq(targets(s, rows, classes));
  s.output((ops::where(is_target, probability - 1, probability) * s.input(math_type(dtype), {})).to(dtype));
}

}  // namespace fulmen::testing::layers
