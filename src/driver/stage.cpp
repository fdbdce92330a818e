#include "driver/stage.h"

namespace fulmen::driver {

void Call::visit(const StageRef& stage, const torch::Modes& current) {
  const Segment& segment = stage->segment;
  if (!stage->epilogue) {
    segment.protect(slots, journal);
  } else if (std::optional<Device> device = segment.graph->early_write_device()) {
    // On a GPU a bad index ends the process, so copies would buy little.
    device->is_cuda() ? journal.give_up() : segment.protect(slots, journal);
  }
  torch::Entered settings(stage->settings.is_valid() ? torch::api("using_settings")(stage->settings) : nb::object());
  try {
    segment.run(slots, current);
  } catch (nb::python_error& error) {
    if (torch::is_interruption(error)) throw;
    throw SegmentFailed{std::move(error)};
  }
  path.push_back({stage, stage->call ? stage->call->run(slots, current, journal) : EagerCall::Outcome()});
  for (Slot slot : stage->released) slots[slot].reset();
}

}  // namespace fulmen::driver
