#include "driver/stage.h"

namespace fulmen::driver {

bool Stage::accepts(Slots& slots, Numbers& numbers, GuardFailure* failure) const {
  if (!prologue.run(slots, failure) || !number_guards.run(slots, numbers, failure)) return false;
  if (!is_retired && segment.accepts(slots)) return true;
  if (failure != nullptr)
    failure->reason = is_retired ? "a size was mispredicted" : "an input that is written to now overlaps another";
  return false;
}

void Call::visit(const StageRef& stage, const torch::Modes& current) {
  Assumptions::Scope running(nullptr);
  const Segment& segment = stage->segment;
  if (!stage->epilogue) {
    segment.protect(slots, journal);
  } else if (std::optional<Device> device = segment.graph->early_write_device()) {
    // On a GPU a bad index ends the process, so copies would buy little.
    device->is_cuda() ? journal.give_up() : segment.protect(slots, journal);
  }
  torch::Entered settings(stage->settings.is_valid() ? torch::api("using_settings")(stage->settings) : nb::object());
  try {
    segment.run(slots, numbers, current);
  } catch (nb::python_error& error) {
    if (torch::is_interruption(error)) throw;
    throw SegmentFailed{std::move(error), stage};
  }
  path.push_back({stage, stage->call ? stage->call->run(slots, numbers, current, journal) : EagerCall::Outcome()});
  for (const auto& [slot, number] : stage->exported_numbers) slots[slot] = torch::python_number(number, numbers);
  for (Slot slot : stage->released) slots[slot].reset();
}

}  // namespace fulmen::driver
