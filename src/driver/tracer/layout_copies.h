#pragma once

#include "passes/aliases.h"

namespace fulmen::driver {

// Copies by `reshape`, `contiguous` and their like, which in eager are views at some values of the symbolic sizes.
// They get guards only once the program could tell, so that an expert with one token usually needs no compilation.
class LayoutCopies {
 public:
  // With `source_is_real`, its root comes from outside the segment, and may overlap any other that does.
  void add(const Value& source, const Value& copy, const Aliases& aliases, bool source_is_real);

  // Each guards the copies that the program could tell from views. False if one is a view in this call.
  bool settle_for_write(const Value& root, bool is_real);
  bool settle_all();

  // At the end of a segment. The values that live on are the roots of the next.
  void keep_reachable(const Values& live, const Aliases& aliases);

  bool are_settled() const { return unsettled_.empty(); }

 private:
  struct Copy {
    TensorType from, to;
    ValueSet source_side, copy_side;  // The roots that may share memory with each.
    bool source_is_real;
  };

  bool settle(const std::function<bool(const Copy&)>& is_noticed);

  std::vector<Copy> unsettled_;
};

}  // namespace fulmen::driver
