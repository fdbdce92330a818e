#pragma once

#include "kernels/matmul/operands.h"

namespace fulmen::kernels {

// The members of each instance of the family: matmuls that share their a, and the hooks around them.
// The prologue stores `input`, and the epilogue reads `result0`, `result1` and so on.
struct MatmulKernel {
  struct Member {
    Window b, bias, result, scales, factor;  // As in Operands.

    void fields(Fields& f) { f(b, bias, result, scales, factor); }
  };

  Window a;
  std::vector<Member> matmuls;
  Packing packing;
  std::optional<Hook> prologue, epilogue;
  std::string tiling;  // The name of one that was forced, or empty for the best in each class of sizes.

  // Such as `fulmen_small_packed_matmuls_epilogue`.
  std::string name(std::string_view kind) const;
};

template <class Base>
struct MatmulInstance : Base, MatmulKernel {
  void fields(Fields& f) override { f(a, matmuls, packing, prologue, epilogue, tiling); }
};

// A matmul, and the launches around it that one kernel can take along.
class MatmulGroup {
 public:
  MatmulGroup(const Site& site, const Operands& first) : site_(site), matmuls_{first} {}

  // Later matmuls of the same a, with a b of the same kind, until there are `most` in all.
  void add_siblings(size_t most, const std::function<bool(const Operands&)>& accepts);

  // A pointwise kernel that reads all of their results, element for element.
  void add_epilogue();

  // The kernel that computes a and nothing larger, if every block can repeat it. Comes after the others.
  void add_prologue();

  size_t matmul_count() const { return matmuls_.size(); }
  const Launch* epilogue() const { return epilogue_ ? &site_.launches[*epilogue_] : nullptr; }

  // All but the first matmul.
  std::vector<size_t> absorbed() const;

  // Fills in the instance.
  template <class Kernel>
  Launch join(std::shared_ptr<Kernel> instance) const {
    Launch joined = join_into(*instance);
    joined.instance = std::move(instance);
    return joined;
  }

 private:
  size_t start() const { return matmuls_[0].position; }
  size_t reach() const { return std::min(site_.launches.size(), start() + kReach); }
  const Value& root(const Matrix& matrix) const { return site_.graph[matrix.view->root].value; }

  bool can_be_prologue(const Launch& launch) const;
  std::vector<size_t> members() const;
  ValueSet hidden() const;
  Launch join_into(MatmulKernel& kernel) const;

  const Site& site_;
  std::vector<Operands> matmuls_;
  std::optional<size_t> prologue_, epilogue_;
};

}  // namespace fulmen::kernels
