#pragma once

#include "kernels/image_windows.h"
#include "kernels/matmul/group.h"
#include "kernels/hopper_matmul/tiling.h"

namespace fulmen::kernels {

// What makes a convolution a matmul: each row of a is a window of an image, and b has a matrix for each of its taps.
// The operands' K is then that of one tap.
struct ImplicitRows : ImageWindows {
  int64_t tap_pitch = 0;  // In b.

  void fields(Fields& f) {
    ImageWindows::fields(f);
    f(tap_pitch);
  }
};

// One large matmul of a half type, on TMA and `wgmma`.
struct HopperMatmul final : MatmulInstance<CudaInstance> {
  // What the schedule loads ahead for the epilogue, as `loaded.w0`, `loaded.w1` and so on.
  struct Loaded {
    Window window;
    bool is_same_in_every_row;

    void fields(Fields& f) { f(window, is_same_in_every_row); }
  };
  std::vector<Loaded> loaded;
  std::optional<ImplicitRows> windows;

  void fields(Fields& f) override {
    MatmulInstance::fields(f);
    f(loaded, windows);
  }
  bool is_slow_to_compile() const override { return true; }
  void write(CudaWriter& out) const override;

  // If it had `m` rows.
  HopperProblem problem(int64_t m) const;
};

// The distance between the runs of contiguous elements of a Matrix or a Window.
const Expr& line_stride(const auto& operand) { return operand.strides[is_k_major(operand) ? 0 : 1]; }

// For operands that TMA can read. `library_time` is that of the op without an epilogue.
Answer propose_hopper(const Site& site, const Operands& matmul, const std::optional<ImplicitRows>& windows,
                      double library_time);

}  // namespace fulmen::kernels
