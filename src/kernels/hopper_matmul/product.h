#pragma once

#include "kernels/image_windows.h"
#include "kernels/matmul/operands.h"

namespace fulmen::kernels {

enum class Stacking : uint8_t {
  kNone,
  kBatch,
  kPartsOfK,   // Each matrix of the result has the next part of K.
  kGroupsOfM,  // Each group of rows meets its own matrix of b.
  kGroupsOfK,  // Each group along K gives its own matrix of the result.
};

// What the Hopper kernel sees of any op that multiplies matrices.
struct Product {
  struct Operand : Matrix {
    Expr pitch = 0;  // From one matrix to the next, or from one tap to the next.
    Expr shift = 0;  // From the start of its view.
  };
  struct Term {
    Operand a, b;  // [M, K] and [N, K].
  };

  size_t position;  // Among the launches.
  std::vector<Term> terms;
  Operand bias, result;
  Stacking stacking = Stacking::kNone;
  Expr matrices = 1;
  const Node* group_ends = nullptr;

  // What makes a convolution a matmul: each row of a is a window of an image, and b has a matrix for each of its taps.
  // The operands' K is then that of one tap.
  std::optional<ImageWindows> windows;

  double library_time = 0;

  DType dtype() const { return terms[0].a.view->value.dtype(); }
  const Expr& m() const { return terms[0].a.sizes[0]; }
  const Expr& n() const { return terms[0].b.sizes[0]; }
  const Value& value() const { return result.view->value; }
  bool gives_floats() const { return value().dtype() == DType::kF32; }
  bool is_grouped() const { return group_ends != nullptr; }

  // The columns from `start` on.
  Product columns(int64_t start, int64_t count) const;
};

// The distance between the runs of contiguous elements of a Matrix or a Window.
const Expr& line_stride(const auto& operand) { return operand.strides[is_k_major(operand) ? 0 : 1]; }

// A matmul, a sum of matmuls or a matmul in parts.
bool is_product(const Op& op);

// That of such an op at this position, or why TMA cannot read its operands.
std::variant<Refusal, Product> find_product(const Site& site, size_t position);

// Why the kernel cannot compute it on this site.
std::optional<Refusal> limit_of(const Site& site, const Product& product);

// Whether TMA can read a matrix of these sizes and strides, if it starts at a multiple of 16 bytes.
bool suits_tma(const Shape& sizes, const Shape& strides);

}  // namespace fulmen::kernels
