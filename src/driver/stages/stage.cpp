#include "driver/stages/stage.h"

#include "symbolic/limits.h"
#include "torch/bridge.h"

namespace fulmen::driver {
namespace {

// A call that loses a race has been computed in vain, and the next ones would probably be too.
constexpr size_t kCallsToYield = 16;

// An optimizer's step writes to many more, and should not copy them just because another thread exists.
constexpr size_t kMostInputsSavedForRace = 8;

}  // namespace

bool Stage::accepts(Slots& slots, Numbers& numbers, GuardFailure* failure) const {
  if (!prologue.run(slots, failure) || !number_guards.run(slots, numbers, failure)) return false;
  if (!premises.hold(slots, failure)) return false;
  if (!is_retired && segment.accepts(slots)) return true;
  if (failure != nullptr)
    failure->reason = is_retired ? "a size was mispredicted" : "an input that is written to now overlaps another";
  return false;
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

void Call::protect(Stage& stage) {
  const Segment& segment = stage.segment;
  bool is_last = stage.epilogue.has_value();
  segment_journal = {};
  bool skips_copies = writes_to_scratch && is_last && !segment.written.empty() && !journal.spares_no_cost();
  if (segment.compiled->communicates() || skips_copies) {
    journal.give_up();
    return segment_journal.give_up();
  }
  bool can_be_undone = !is_last || (segment.written.empty() ? journal.spares_no_cost() : stage.parts().writes_early());
  bool may_race = !segment.written.empty() && !claim && stage.is_contested();
  if (!can_be_undone && !may_race) return;
  if (!segment.written.empty()) {
    Tensors inputs = segment.arguments(slots);
    const WrittenParts& parts = stage.parts();
    is_repeatable = !is_last;
    if (may_race && (segment.written.size() <= kMostInputsSavedForRace || journal.spares_no_cost())) {
      Journal extended = journal;
      parts.save(inputs, numbers, false, extended);
      if ((is_repeatable = extended.can_undo())) journal = std::move(extended);
    }
    if (!is_last || (!is_repeatable && parts.writes_early())) parts.save(inputs, numbers, is_last, journal);
    if (!journal.can_undo() && parts.writes_early()) parts.save(inputs, numbers, true, segment_journal);
  }
  if (segment.compiled->is_random()) journal.save_generators(segment.generators);
}

void Call::run_segment(const StageRef& stage, const torch::Modes& current) {
  Assumptions::Scope running(nullptr);
  const Segment& segment = stage->segment;
  torch::Entered settings(stage->using_settings());
  if (stage->is_contested()) {
    check_for_race(*stage);
    if (stage->epilogue->can_claim(stage->writes_parts())) {  // NOLINT(bugprone-unchecked-optional-access)
      export_numbers(*stage);
      claim = stage->epilogue->claim(slots);  // NOLINT(bugprone-unchecked-optional-access)
    }
  }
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
  torch::Entered settings(stage->call ? stage->using_settings() : nb::object());
  path.push_back({stage, stage->call ? stage->call->run(slots, numbers, current, journal) : EagerCall::Outcome()});
  if (stage->call && stage->call->is_truth_test() && path.back().outcome.result.is_valid())
    stage->note_truth(path.back().outcome.result);
  export_numbers(*stage);
  release(*stage);
}

void Call::export_numbers(const Stage& stage) {
  for (const auto& [slot, number] : stage.exported_numbers) slots[slot] = torch::python_number(number, numbers);
}

void Call::check_for_race(Stage& stage) {
  if (claim || stage.epilogue->still_holds(slots)) return;  // NOLINT(bugprone-unchecked-optional-access)
  bool can_start_again = is_repeatable && journal.can_undo();
  (path.empty() ? stage : *path.front().stage).calls_to_yield = can_start_again ? kCallsToYield : SIZE_MAX;
  if (can_start_again) throw interpreter::Raced();
}

void Call::withdraw_claim() {
  if (!claim || !journal.can_undo()) return;
  claim->withdraw() ? claim.reset() : journal.give_up();
}

bool Call::step_back() {
  if (is_careful || !segment_journal.can_undo() || (claim && !claim->withdraw())) return false;
  claim.reset();
  segment_journal.undo();
  return is_careful = true;
}

void Call::release(const Stage& stage) {
  for (Slot slot : stage.released) slots[slot].reset();
}

}  // namespace fulmen::driver
