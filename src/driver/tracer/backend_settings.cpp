#include "driver/tracer/backend_settings.h"

#include "torch/bridge.h"

namespace fulmen::driver {

using torch::bridge;

nb::object BackendSettings::change(const std::function<nb::object()>& setter,
                                   const std::function<void()>& end_segment) {
  nb::object before = bridge().read_settings();
  if (!were_changed()) callers_ = before;
  nb::object result = setter();
  nb::object after = bridge().read_settings();
  if (bridge().same_for_kernels(before, after)) return result;
  torch::Entered earlier(bridge().using_settings(before));
  end_segment();
  for_kernels_ = bridge().same_for_kernels(callers_, after) ? nb::object() : after;
  return result;
}

bool BackendSettings::differ_from_callers() const {
  return were_changed() && !callers_.equal(bridge().read_settings());
}

nb::object BackendSettings::using_callers() const {
  return were_changed() ? bridge().using_settings(callers_) : nb::object();
}

void BackendSettings::restore() const {
  if (were_changed()) bridge().write_settings(callers_);
}

}  // namespace fulmen::driver
