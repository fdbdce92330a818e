#pragma once

#include <unordered_map>
#include <vector>

#include "torch/python.h"

namespace fulmen::driver {

// What the program has assigned to one attribute of tensors, `grad` or `data`. The real tensors stay as they were.
class AssignedField {
 public:
  void assign(nb::handle tensor, nb::handle value);
  nb::handle find(nb::handle tensor) const;  // Null if it has not been assigned.
  bool empty() const { return tensors_.empty(); }

  // Forgets them all, and gives the list of tensors and the list of their values.
  std::pair<nb::list, nb::list> take();

 private:
  std::vector<nb::object> tensors_;
  std::unordered_map<PyObject*, nb::object> values_;
};

}  // namespace fulmen::driver
