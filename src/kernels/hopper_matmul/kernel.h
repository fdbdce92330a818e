#pragma once

#include "kernels/hopper_matmul/loads.h"

namespace fulmen::kernels {

// Matmuls of a half type, on TMA and `wgmma`.
struct HopperMatmul final : CudaInstance {
  struct Operand : Window {
    Expr pitch;

    void fields(Fields& f) { f(static_cast<Window&>(*this), pitch); }
  };

  // One for each of a member's products.
  struct Weight {
    std::vector<Operand> b;  // For each term.
    Window bias, result;

    void fields(Fields& f) { f(b, bias, result); }
  };

  // Its epilogue reads `result` and `partner`.
  struct Member {
    std::vector<Operand> a;  // For each term.
    std::vector<Weight> weights;
    Expr matrices;
    std::optional<Hook> epilogue;
    std::vector<Loaded> loaded;

    const Expr& m() const { return a[0].sizes[0]; }
    const Expr& n() const { return weights[0].b[0].sizes[0]; }
    void fields(Fields& f) { f(a, weights, matrices, epilogue, loaded); }
  };

  std::vector<Member> members;
  Stacking stacking = Stacking::kNone;
  Window group_ends;
  std::optional<ImageWindows> windows;
  HopperProblem problem;
  std::string tiling;  // The name of one that was forced, or empty for the best in each class of sizes.

  void fields(Fields& f) override { f(members, stacking, group_ends, windows, problem, tiling); }
  bool is_slow_to_compile() const override { return true; }
  void write(CudaWriter& out) const override;
};

// The kernel that takes the place of the members' launches.
Launch join_members(const Site& site, const Members& members, const std::string& tiling);

}  // namespace fulmen::kernels
