#include "ops/tensor.h"

#include <algorithm>

#include "ops/backward.h"
#include "symbolic/assumptions.h"

namespace fulmen {

void Backward::give(const Arg& operand, const std::function<Value()>& gradient) {
  if (!operand.is_tensor() || !wants(operand.tensor())) return;
  const Value& x = operand.tensor();
  accumulate(x, ops::convert(builder, ops::sum_to(builder, gradient(), x.sizes()), x.dtype()));
}

namespace ops {
namespace {

// Whether `size` broadcasts to `target`. Sizes that are equal in this call are tied, even if they are 1.
bool stretches_to(const Expr& size, const Expr& target) {
  if (size == target || size == 1) return true;
  return decide_equal(size, current_value(size) == current_value(target) || current_value(size) != 1 ? target : 1);
}

// A reshape that chooses the strides of dimensions of size 1, from which PyTorch guesses whether channels come last.
Value view_with(Builder& b, const Value& x, const Shape& sizes, const Shape& strides) {
  TensorType type{x.dtype(), x.device(), sizes, strides};
  std::optional<Shape> usual = view_strides(x.type(), sizes);
  if (x.sizes() == sizes || !usual || !same_layout(type, {x.dtype(), x.device(), sizes, *usual}))
    return reshape(b, x, sizes);
  Op op = b.draft(prims::kReshape, {x, sizes});
  Value result = op.results.emplace_back(b.new_value(std::move(type)));
  b.append(std::move(op));
  return result;
}

}  // namespace

Value convert(Builder& b, const Value& x, DType dtype) {
  return x.dtype() == dtype ? x : b.emit_one(prims::kConvert, {x, dtype});
}

Value copy(Builder& b, const Value& x, const Shape& strides) { return b.emit_one(prims::kCopy, {x, strides}); }

Value with_strides(Builder& b, const Value& x, const Shape& strides) {
  return x.strides() == strides ? x : copy(b, x, strides);
}

Value full(Builder& b, const Shape& sizes, const Arg& number, DType dtype, Device device) {
  return b.emit_one(prims::kFull, {sizes, number, dtype, device});
}

Value full_like(Builder& b, const Value& x, const Arg& number) {
  return full(b, x.sizes(), number, x.dtype(), x.device());
}

Value reshape(Builder& b, const Value& x, const Shape& sizes) {
  if (x.sizes() == sizes) return x;
  Value source = view_strides(x.type(), sizes) ? x : copy(b, x, contiguous_strides(x.sizes()));
  return b.emit_one(prims::kReshape, {source, sizes});
}

Value permute(Builder& b, const Value& x, const Dims& dims) {
  return dims == all_dims(x.rank()) ? x : b.emit_one(prims::kPermute, {x, dims});
}

Value transpose(Builder& b, const Value& x, int first, int second) {
  Dims dims = all_dims(x.rank());
  if (first != second) std::swap(dims[first], dims[second]);
  return permute(b, x, dims);
}

Value broadcast(Builder& b, const Value& x, const Shape& sizes) {
  require(x.sizes().size() <= sizes.size());
  Value aligned = unsqueeze(b, x, all_dims(static_cast<int>(sizes.size()) - x.rank()));
  for (int dim = 0; dim < aligned.rank(); ++dim) require(stretches_to(aligned.size(dim), sizes[dim]));
  return aligned.sizes() == sizes ? aligned : b.emit_one(prims::kExpand, {aligned, sizes});
}

Value slice(Builder& b, const Value& x, int dim, const Expr& start, const Expr& length, const Expr& step) {
  if (start == 0 && length == x.size(dim) && step == 1) return x;
  return b.emit_one(prims::kSlice, {x, dim, start, length, step});
}

Value unsqueeze(Builder& b, const Value& x, const Dims& dims) {
  Shape sizes = x.sizes();
  Shape strides = x.strides();
  for (int dim : dims) {
    Expr stride = dim < std::ssize(sizes) ? sizes[dim] * strides[dim] : 1;
    sizes.insert(sizes.begin() + dim, 1);
    strides.insert(strides.begin() + dim, stride);
  }
  return view_with(b, x, sizes, strides);
}

Value squeeze(Builder& b, const Value& x, const Dims& dims) {
  Shape sizes;
  Shape strides;
  for (int dim = 0; dim < x.rank(); ++dim) {
    if (std::ranges::count(dims, dim) > 0) continue;
    sizes.push_back(x.size(dim));
    strides.push_back(x.strides()[dim]);
  }
  return view_with(b, x, sizes, strides);
}

Value pad(Builder& b, const Value& x, int dim, const Expr& before, const Expr& size) {
  if (x.size(dim) == size) return x;
  Shape sizes = x.sizes();
  sizes[dim] = size;
  return b.emit_one(prims::kUpdateSlice, {full(b, sizes, 0, x.dtype(), x.device()), x, dim, before, 1});
}

Value positions(Builder& b, const Shape& sizes, int dim, Device device) {
  Shape line(sizes.size(), 1);
  line[dim] = sizes[dim];
  return broadcast(b, reshape(b, b.emit_one(prims::kIota, {sizes[dim], device}), line), sizes);
}

Value reduce(Builder& b, const OpInfo& reduction, const Value& x, const Dims& dims, bool keep_dims) {
  Value wide = convert(b, x, math_type(x.dtype()));
  Value result = extent(x, dims) == 1 ? squeeze(b, wide, dims) : b.emit_one(reduction, {wide, dims});
  return keep_dims ? unsqueeze(b, result, dims) : result;
}

Value sum_to(Builder& b, const Value& x, const Shape& sizes) {
  int added = x.rank() - static_cast<int>(sizes.size());
  Dims dims;
  for (int dim = 0; dim < x.rank(); ++dim) {
    Expr size = dim < added ? Expr(1) : sizes[dim - added];
    require(stretches_to(size, x.size(dim)));
    if (x.size(dim) != size) dims.push_back(dim);
  }
  return reshape(b, dims.empty() ? x : reduce(b, prims::kSum, x, dims, false), sizes);
}

Shape broadcast_shape(const std::vector<Arg>& operands) {
  Shape result;
  for (const Arg& operand : operands) {
    if (!operand.is_tensor()) continue;
    const Shape& sizes = operand.tensor().sizes();
    if (sizes.size() > result.size()) result.insert(result.begin(), sizes.size() - result.size(), 1);
    for (size_t dim = 0; dim < sizes.size(); ++dim) {
      Expr& size = result[result.size() - sizes.size() + dim];
      Expr other = sizes[dim];
      if (size == 1 || (current_value(size) == 1 && current_value(other) != 1)) std::swap(size, other);
      require(stretches_to(other, size));
    }
  }
  return result;
}

Value apply(Builder& b, const OpInfo& prim, std::vector<Arg> operands) {
  Shape sizes = broadcast_shape(operands);
  for (Arg& operand : operands) {
    if (operand.is_tensor()) operand = broadcast(b, operand.tensor(), sizes);
  }
  Args args;
  args.positional = std::move(operands);
  return b.emit_one(prim, std::move(args));
}

Term Term::mean(const Dims& dims) const { return sum(dims) / extent(value, dims); }

Dims inverse_permutation(const Dims& dims) {
  Dims inverse(dims.size());
  for (size_t i = 0; i < dims.size(); ++i) inverse[dims[i]] = static_cast<int>(i);
  return inverse;
}

Expr extent(const Value& x, const Dims& dims) {
  Expr count = 1;
  for (int dim : dims) count = count * x.size(dim);
  return count;
}

}  // namespace ops
}  // namespace fulmen
