#pragma once

#include "kernels/matmul/hopper_tiling.h"
#include "kernels/matmul/operands.h"

namespace fulmen::kernels {

// A half-precision product, with the pointwise kernel that follows it. That reads `products`, and `loaded.w0` and so
// on.
struct HopperMatmul final : CudaInstance {
  Window input;
  ProductWindows operands;
  std::vector<Window> loaded;  // What the epilogue reads element for element, which the schedule loads ahead.
  std::optional<Hook> epilogue;
  std::string tiling;  // Its name, or empty for the best in each class of sizes.

  void fields(Fields& f) override { f(input, operands, loaded, epilogue, tiling); }
  bool is_slow_to_compile() const override { return true; }
  void write(CudaWriter& out) const override;

  // If it had `m` rows.
  MatmulSizes sizes(int64_t m) const;
};

inline bool is_k_major(const Window& operand) { return operand.strides[1] == 1; }

// The distance between the operand's runs of contiguous elements.
inline const Expr& line_stride(const Window& operand) { return operand.strides[is_k_major(operand) ? 0 : 1]; }

}  // namespace fulmen::kernels
