#pragma once

#include <map>

#include "ir/op.h"

namespace fulmen::torch {

// Checks extrapolated sizes before their ops run, for code that could not start again once one had turned out wrong.
// It runs their meta kernels once for each set of sizes.
class FittedSizes {
 public:
  FittedSizes() = default;
  FittedSizes(const std::vector<OpRef>& ops, Numbers traced);

  bool is_empty() const { return ops_.empty(); }
  bool hold(const Numbers& numbers) const;

 private:
  void collect(const std::vector<OpRef>& ops);

  std::vector<OpRef> ops_;
  std::vector<int> symbols_;  // That their arguments depend on.
  Numbers traced_;
  mutable std::map<Numbers, bool> verdicts_;  // By the values of those symbols. Guarded by the GIL.
};

}  // namespace fulmen::torch
