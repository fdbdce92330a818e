#include "driver/stages/call.h"

#include <algorithm>

#include "interpreter/capture.h"
#include "symbolic/limits.h"

namespace fulmen::driver {
namespace {

// A call that loses a race has been computed in vain, and the next ones would probably be too.
constexpr size_t kCallsToYield = 16;

}  // namespace

void Call::protect(Stage& stage) {
  const Segment& segment = stage.segment;
  const CompiledTrace& compiled = *segment.compiled;
  bool is_last = stage.epilogue.has_value();
  segment_journal = Journal(is_tracing ? Journal::kAllTensors : Journal::kSmallTensors);
  if (compiled.communicates() || (writes_to_scratch && !segment.written.empty() && !is_tracing))
    return segment_journal.give_up();
  if (!segment.written.empty()) {
    const WrittenParts& parts = stage.parts();
    if (parts.writes_early()) parts.save_for_failure(segment.arguments(slots), numbers, segment_journal);
    if (!is_last && journal.keeps_all_tensors()) parts.save(segment.arguments(slots), numbers, journal);
  }
  if (!compiled.is_random()) return;
  if (is_tracing || compiled.may_raise_after_drawing()) segment_journal.save_generators(segment.generators);
  if (!is_last) journal.save_generators(segment.generators);
}

void Call::run_segment(const StageRef& stage, const torch::Modes& current) {
  Assumptions::Scope running(nullptr);
  const Segment& segment = stage->segment;
  torch::Entered settings(stage->using_settings());
  if (stage->is_contested()) {
    check_for_race(*stage);
    if (stage->epilogue->can_claim()) {  // NOLINT(bugprone-unchecked-optional-access)
      export_numbers(*stage);
      claim = stage->epilogue->claim(slots);  // NOLINT(bugprone-unchecked-optional-access)
    }
  }
  try {
    protect(*stage);
    segment.run(slots, numbers, current);
    journal.end_draws();
  } catch (nb::python_error& error) {
    if (torch::is_interruption(error)) throw;
    throw SegmentFailed{std::move(error), stage};
  } catch (const Inexpressible& error) {
    PyErr_SetString(PyExc_OverflowError, error.what());
    throw SegmentFailed{nb::python_error(), stage};
  }
  has_effects |= segment.has_effects();
  bool is_saved = segment.written.empty() || (!stage->epilogue && journal.keeps_all_tensors());
  if (!is_saved || segment.compiled->communicates()) journal.give_up();
}

void Call::conclude(const StageRef& stage, const torch::Modes& current) {
  Assumptions::Scope running(nullptr);
  torch::Entered settings(stage->call ? stage->using_settings() : nb::object());
  has_effects |= stage->call && stage->call->has_effects();
  path.push_back({stage, stage->call ? stage->call->run(slots, numbers, current, journal) : EagerCall::Outcome()});
  if (stage->call && stage->call->is_truth_test() && path.back().outcome.result.is_valid())
    stage->note_truth(path.back().outcome.result);
  export_numbers(*stage);
  release(*stage);
}

void Call::export_numbers(const Stage& stage) {
  for (const auto& [slot, number] : stage.exported_numbers) slots[slot] = torch::python_number(number, numbers);
}

// A piece that has written draws no ticket after computing, so what is left here is as much of a race in eager.
void Call::check_for_race(Stage& stage) {
  if (claim || !journal.can_undo()) return;
  if (stage.epilogue->still_holds(slots)) return;  // NOLINT(bugprone-unchecked-optional-access)
  (path.empty() ? stage : *path.front().stage).calls_to_yield = kCallsToYield;
  throw interpreter::Raced();
}

bool Call::step_back() {
  if (claim && !claim->withdraw()) return false;
  claim.reset();
  if (!segment_journal.can_undo()) return false;
  segment_journal.undo();
  return true;
}

void Call::start_again() {
  journal.undo();
  path.clear();
  slots.resize(interpreter::kKwargsSlot + 1);
  has_effects = is_recovering = false;
}

void Call::hand_on_varying(const Stage& stage) {
  constexpr size_t kMostKept = 32;
  std::vector<std::pair<int, int64_t>>& kept = summary.varying;
  for (const auto& [dim, expr] : stage.varying) {
    std::pair found(dim, try_evaluate(expr, numbers).value_or(0));
    if (found.second < 2 || std::ranges::count(kept, found) > 0) continue;
    if (kept.size() == kMostKept) kept.erase(kept.begin());
    kept.push_back(found);
  }
}

void Call::release(const Stage& stage) {
  for (Slot slot : stage.released) slots[slot].reset();
}

}  // namespace fulmen::driver
