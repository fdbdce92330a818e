#include "driver/stage.h"

namespace fulmen::driver {

void Call::visit(const StageRef& stage, const torch::Modes& current) {
  const Segment& segment = stage->segment;
  if (!stage->epilogue) {
    segment.protect(slots, journal);
  } else if (segment.graph->writes_early()) {
    journal.give_up();
  }
  torch::Entered settings(stage->settings.is_valid() ? torch::api("using_settings")(stage->settings) : nb::object());
  try {
    segment.run(slots, current);
  } catch (nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    throw SegmentFailed{std::move(error)};
  }
  path.push_back({stage, stage->call ? stage->call->run(slots, current, journal) : EagerCall::Outcome()});
  for (Slot slot : stage->released) slots[slot].reset();
}

}  // namespace fulmen::driver
