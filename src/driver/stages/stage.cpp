#include "driver/stages/stage.h"

#include "torch/bridge.h"

namespace fulmen::driver {

bool Stage::accepts(Slots& slots, Numbers& numbers, GuardFailure* failure) const {
  if (!prologue.run(slots, failure) || !number_guards.run(slots, numbers, failure)) return false;
  if (!premises.hold(slots, failure)) return false;
  const char* reason = retirement != nullptr                                   ? retirement
                       : needs_lone_thread && interpreter::has_other_threads() ? "there are now other threads"
                       : !segment.accepts(slots) ? "an input that is written to now overlaps another"
                                                 : nullptr;
  if (reason != nullptr && failure != nullptr) failure->reason = reason;
  return reason == nullptr;
}

nb::object Stage::using_settings() const {
  return settings.is_valid() ? torch::bridge().using_settings(settings) : nb::object();
}

const WrittenParts& Stage::parts() {
  if (written_parts) return *written_parts;
  const Pipeline& pipeline = segment.compiled->pipeline();
  return written_parts.emplace(pipeline.functional(), pipeline.forward().last());
}

void Stage::note_truth(nb::handle truth) {
  bool value = truth.is(Py_True);
  truth_repeats = std::exchange(last_truth, value) == value ? truth_repeats + 1 : 1;
}

}  // namespace fulmen::driver
