#pragma once

#include "kernels/matmul/group.h"
#include "kernels/matmul/hopper_tiling.h"

namespace fulmen::kernels {

// One large matmul of a half type, on TMA and `wgmma`. Its epilogue also reads `loaded.w0`, `loaded.w1` and so on.
struct HopperMatmul final : MatmulInstance<CudaInstance> {
  std::vector<Window> loaded;  // What the epilogue reads element for element, which the schedule loads ahead.

  void fields(Fields& f) override {
    MatmulInstance::fields(f);
    f(loaded);
  }
  bool is_slow_to_compile() const override { return true; }
  void write(CudaWriter& out) const override;

  // If it had `m` rows.
  HopperProblem problem(int64_t m) const;
};

// The distance between the runs of contiguous elements of a Matrix or a Window.
const Expr& line_stride(const auto& operand) { return operand.strides[is_k_major(operand) ? 0 : 1]; }

}  // namespace fulmen::kernels
