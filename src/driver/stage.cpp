#include "driver/stage.h"

#include "symbolic/limits.h"

namespace fulmen::driver {
namespace {

nb::object using_settings(const Stage& stage) {
  return stage.settings.is_valid() ? torch::api("using_settings")(stage.settings) : nb::object();
}

}  // namespace

bool Stage::accepts(Slots& slots, Numbers& numbers, GuardFailure* failure) const {
  if (!prologue.run(slots, failure) || !number_guards.run(slots, numbers, failure)) return false;
  if (!is_retired && segment.accepts(slots)) return true;
  if (failure != nullptr)
    failure->reason = is_retired ? "a size was mispredicted" : "an input that is written to now overlaps another";
  return false;
}

void Stage::note_truth(nb::handle truth) {
  bool value = truth.is(Py_True);
  truth_repeats = std::exchange(last_truth, value) == value ? truth_repeats + 1 : 1;
}

void Call::protect(Stage& stage) {
  const Segment& segment = stage.segment;
  if (segment.graph->communicates()) return journal.give_up();
  bool is_last = stage.epilogue.has_value();
  if (!segment.written.empty()) {
    if (!stage.written_parts) {
      std::vector<PassLog::Entry> traces = segment.graph->forward_traces();
      auto is_functional = [](const PassLog::Entry& trace) {
        return trace->provenance.starts_with("removal of mutation");
      };
      stage.written_parts.emplace(**std::ranges::find_if(traces.rbegin(), traces.rend(), is_functional),
                                  *traces.back());
    }
    if (is_last && !stage.written_parts->writes_early()) return;
    Tensors inputs;
    for (const Segment::Input& input : segment.inputs)
      inputs.push_back(input.literal.is_valid() ? input.literal : slots[input.slot]);
    stage.written_parts->save(inputs, numbers, is_last, journal);
  } else if (is_last && !journal.spares_no_cost()) {
    return;
  }
  if (segment.graph->is_random()) journal.save_generators(segment.generators);
}

void Call::run_segment(const StageRef& stage, const torch::Modes& current) {
  Assumptions::Scope running(nullptr);
  const Segment& segment = stage->segment;
  torch::Entered settings(using_settings(*stage));
  try {
    protect(*stage);
    segment.run(slots, numbers, current);
  } catch (nb::python_error& error) {
    if (torch::is_interruption(error)) throw;
    throw SegmentFailed{std::move(error), stage};
  } catch (const Inexpressible& error) {
    PyErr_SetString(PyExc_OverflowError, error.what());
    throw SegmentFailed{nb::python_error(), stage};
  }
}

void Call::conclude(const StageRef& stage, const torch::Modes& current) {
  Assumptions::Scope running(nullptr);
  torch::Entered settings(stage->call ? using_settings(*stage) : nb::object());
  path.push_back({stage, stage->call ? stage->call->run(slots, numbers, current, journal) : EagerCall::Outcome()});
  if (stage->call && stage->call->is_truth_test() && path.back().outcome.result.is_valid())
    stage->note_truth(path.back().outcome.result);
  for (const auto& [slot, number] : stage->exported_numbers) slots[slot] = torch::python_number(number, numbers);
  release(*stage);
}

void Call::release(const Stage& stage) {
  for (Slot slot : stage.released) slots[slot].reset();
}

}  // namespace fulmen::driver
