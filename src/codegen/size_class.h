#pragma once

#include "symbolic/expr.h"

namespace fulmen::codegen {

// The calls that one variant of a kernel serves. It starts as all of them. Each question about a size gets the
// answer for one example call, and leaves out the calls that would have had another.
class SizeClass {
 public:
  explicit SizeClass(std::span<const int64_t> example = {}) : example_(example.begin(), example.end()) {}

  bool at_most(const Expr& size, int64_t limit);

  // Whether any of these is too large for 32-bit arithmetic. May be asked once.
  // This and `contains` throw `Inexpressible` if 64 bits might not do either.
  bool needs_wide_indices(const std::vector<Expr>& indices);

  bool contains(std::span<const int64_t> parameters) const;

 private:
  bool has_wide_index(std::span<const int64_t> parameters) const;

  Numbers example_;
  std::vector<std::pair<Expr, Range>> ranges_;
  std::vector<Expr> indices_;
  bool is_always_wide_ = false;
  bool has_wide_index_ = false;
};

}  // namespace fulmen::codegen
