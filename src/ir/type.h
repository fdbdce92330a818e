#pragma once

#include <optional>
#include <vector>

#include "base/dtype.h"
#include "symbolic/expr.h"

namespace fulmen {

using Shape = std::vector<Expr>;  // Sizes or strides.
using Dims = std::vector<int>;

// Strides are eager's. They decide which reshapes are views, and how a value is laid out if it is ever stored.
struct TensorType {
  DType dtype = DType::kF32;
  Device device;
  Shape sizes;
  Shape strides;

  int rank() const { return static_cast<int>(sizes.size()); }
  Expr numel() const;
  bool operator==(const TensorType&) const = default;
};

Expr product(const Shape& sizes);

// 0, 1, ..., rank - 1.
Dims all_dims(int rank);

// Strides without gaps, for dimensions listed from the outermost to the innermost.
Shape dense_strides(const Shape& sizes, const Dims& order);
Shape contiguous_strides(const Shape& sizes);
TensorType contiguous_type(DType dtype, Device device, Shape sizes);

// Dimensions from the largest stride to the smallest. Where that depends on the call, it is the traced call's order.
Dims memory_order(const TensorType& type);

// These three never guard: they say no unless the form of the sizes and strides shows otherwise.
bool is_contiguous(const TensorType& type);

// Whether the elements fill a block of memory exactly once, in any order.
bool is_dense(const TensorType& type);

// Whether two types of one shape place every element alike. Strides of dimensions of size one do not matter.
bool same_layout(const TensorType& a, const TensorType& b);

// The strides that eager gives to the result of an elementwise operation on these operands.
Shape elementwise_strides(const Shape& sizes, const std::vector<const TensorType*>& operands);

// The strides of `torch.empty_like`.
Shape preserved_strides(const TensorType& type);

// The strides of a view with other sizes of the same product, if there is one in every call.
std::optional<Shape> view_strides(const TensorType& type, const Shape& sizes);

// The same, if there is one in this call. It adds the conditions under which `view_strides` finds it from then on.
std::optional<Shape> decide_view_strides(const TensorType& type, const Shape& sizes);

// Adds conditions under which making a `to` of a `from` needs a copy. False, with none added, if this call needs none.
bool rule_out_view(const TensorType& from, const TensorType& to);

// Whether any of its sizes or strides is.
bool is_symbolic(const TensorType& type);

// cuda:0 f32[4, 2048]
void append(std::string& text, const TensorType& type);

}  // namespace fulmen
