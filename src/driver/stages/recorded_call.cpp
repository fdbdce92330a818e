#include "driver/stages/recorded_call.h"

#include <algorithm>

namespace fulmen::driver {

RecordedCall::RecordedCall(const Call& call, const Tensors& arguments)
    : slots_(call.slots), numbers_(call.numbers), modes_(call.modes) {
  std::vector<Slot> referred;
  for (const auto& [stage, outcome] : call.path) {
    stages_.push_back(stage);
    outcomes_.push_back(outcome.key);
    for (const Segment::Result& result : stage->segment.results) slots_[result.slot].reset();
    if (!stage->call) continue;
    std::ranges::copy(stage->call->referred_slots(), std::back_inserter(referred));
    for (Slot slot : stage->branches.at(outcome.key).results) slots_[slot].reset();
  }
  for (Slot slot = 0; slot < slots_.size(); ++slot) {
    nb::object& object = slots_[slot];
    if (!object.is_valid()) continue;
    auto argument = std::ranges::find_if(arguments, [&](const nb::object& leaf) { return leaf.is(object); });
    bool is_tensor = torch::is_tensor(object);
    if (is_tensor && argument != arguments.end()) argument_slots_.emplace_back(slot, argument - arguments.begin());
    if (is_tensor ? argument != arguments.end() : std::ranges::count(referred, slot) == 0) object.reset();
  }
}

// A stage with symbolic sizes may save all of a table that has grown since, where eager saves the same part of it.
bool RecordedCall::took_same_way(const RecordedCall& other) const {
  if (stages_ != other.stages_) return false;
  for (Slot slot = 0; slot < std::min(slots_.size(), other.slots_.size()); ++slot) {
    const nb::object& mine = slots_[slot];
    const nb::object& theirs = other.slots_[slot];
    bool are_tensors = mine.is_valid() && theirs.is_valid() && torch::is_tensor(mine) && torch::is_tensor(theirs);
    if (are_tensors && !mine.is(theirs) && torch::type_of(mine) != torch::type_of(theirs)) return false;
  }
  return true;
}

bool RecordedCall::is_random() const {
  return std::ranges::any_of(stages_,
                             [](const StageRef& stage) { return stage->call || stage->segment.compiled->is_random(); });
}

void RecordedCall::repeat(const Tensors& arguments) const {
  Assumptions::Scope running(nullptr);
  Slots slots = slots_;
  for (const auto& [slot, index] : argument_slots_) slots[slot] = arguments.at(index);
  Journal journal(Journal::kAllTensors);

  for (size_t i = 0; i < stages_.size(); ++i) {
    Stage& stage = *stages_[i];
    if (!stage.segment.written.empty()) stage.parts().save(stage.segment.arguments(slots), numbers_, journal);
    if (stage.segment.compiled->is_random()) journal.save_generators(stage.segment.generators);
    torch::Entered settings(stage.using_settings());
    stage.segment.run(slots, numbers_, modes_);
    journal.end_draws();
    if (!stage.call) continue;
    EagerCall::Outcome outcome = stage.call->run(slots, numbers_, modes_, journal);
    if (outcome.key != outcomes_[i]) {
      journal.undo();
      throw std::runtime_error(
          cat("when a checkpointed function ran again, ", stage.call->name(), " had another outcome"));
    }
    const std::vector<Slot>& places = stage.branches.at(outcome.key).results;
    for (size_t part = 0; part < places.size(); ++part) slots[places[part]] = outcome.parts[part];
  }
  journal.undo();
}

}  // namespace fulmen::driver
