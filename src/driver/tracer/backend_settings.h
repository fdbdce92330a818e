#pragma once

#include <functional>

#include "torch/python.h"

namespace fulmen::driver {

// PyTorch's back-end settings really change while tracing. Those that kernels read go with the segments recorded under
// them.
class BackendSettings {
 public:
  // Calls `setter`. If kernels would notice, it then calls `end_segment`, under the settings from before.
  nb::object change(const std::function<nb::object()>& setter, const std::function<void()>& end_segment);

  bool were_changed() const { return callers_.is_valid(); }
  bool differ_from_callers() const;
  nb::object using_callers() const;  // A context manager, or null.
  void restore() const;

  const nb::object& for_kernels() const { return for_kernels_; }  // Null while they are the caller's.

 private:
  nb::object callers_;
  nb::object for_kernels_;
};

}  // namespace fulmen::driver
