#pragma once

#include "base/number_format.h"
#include "kernels/template.h"

// What every kernel of the family sees of a matmul.
namespace fulmen::kernels {

// A tensor seen as a matrix.
struct Matrix {
  const Node* view = nullptr;  // Null if it is absent.
  Shape sizes, strides;
};

// What estimates go by. A symbolic size counts as that of the traced call.
struct MatmulSizes {
  DType dtype;
  int64_t m, n, k;

  double elements() const { return static_cast<double>(m) * static_cast<double>(n); }
  double multiplications() const { return elements() * static_cast<double>(k); }
  double weights() const { return static_cast<double>(n) * static_cast<double>(k); }
};

struct Operands {
  size_t position;        // Among the launches.
  Matrix a;               // [M, K]
  Matrix b;               // [N, K]. If it is packed, the strides are those of its codes.
  Matrix bias, result;    // [M, N]
  Matrix scales, factor;  // Of a packed b.
  Packing packing;

  DType dtype() const { return a.view->value.dtype(); }
  const Expr& m() const { return a.sizes[0]; }
  const Expr& n() const { return b.sizes[0]; }
  const Expr& k() const { return b.sizes[1]; }
  MatmulSizes sizes() const { return {dtype(), guess(m()), guess(n()), guess(k())}; }
};

// Of a Matrix or a Window.
bool is_k_major(const auto& operand) { return operand.strides[1] == 1; }

// Kernels hold N and K in 32 bits.
bool is_fixed_side(const Expr& size, int64_t least = 1);

// Whether it is an `ops::kMatmul`, or the same with a packed weight.
bool is_matmul(const Op& op);

// Those of such an op, or why no kernel can read them.
std::variant<Refusal, Operands> find_operands(const Graph& graph, const Op& op, size_t position);

class MatmulTemplate : public Template {
 public:
  MatmulTemplate(std::string_view name, Kind kind, Device::Kind device) : Template(name, kind), device_(device) {}

  bool handles(const Op& op) const final { return is_matmul(op) && op.result().device().kind == device_; }
  Answer propose(const Site& site) const final;

 private:
  virtual Answer propose_for(const Site& site, const Operands& matmul) const = 0;

  Device::Kind device_;
};

}  // namespace fulmen::kernels
