#include "driver/stages/journal.h"

#include "driver/stages/sleeping_threads.h"
#include "torch/bridge.h"

namespace fulmen::driver {

nb::object Journal::most_bytes() const {
  return keeps_all_tensors() ? nb::none() : nb::object(nb::int_(kMostSmallBytes));
}

void Journal::add(nb::object restore) {
  if (restore.is_none()) return give_up();
  tensors_.push_back(std::move(restore));
}

void Journal::save_tensors(const std::vector<nb::object>& tensors) {
  if (!tensors.empty() && can_undo_) add(torch::bridge().snapshot_tensors(torch::to_list(tensors), most_bytes()));
}

void Journal::save_operands(nb::handle function, nb::handle args, const std::vector<nb::object>& tensors) {
  if (tensors.empty() || !can_undo_) return;
  add(keeps_all_tensors() ? torch::bridge().snapshot_operands(function, args, torch::to_list(tensors)) : nb::none());
}

void Journal::save_parts(nb::handle parts) {
  if (can_undo_) add(torch::bridge().snapshot_parts(parts, most_bytes()));
}

void Journal::save_generators(const std::vector<nb::object>& arguments) {
  if (!can_undo_) return;
  nb::object sleepers = sleeping_threads();
  has_skipped_generators_ |= !sleepers.is_valid();
  if (sleepers.is_valid())
    generators_.push_back(nb::make_tuple(sleepers, torch::bridge().generator_restorers(torch::to_list(arguments))));
}

// The generators' restorers are C code, so no thread can wake after the check.
void Journal::undo() {
  nb::object sleepers = generators_.empty() ? nb::object() : sleeping_threads();
  for (; !generators_.empty(); generators_.pop_back()) {
    if (!sleepers.is_valid() || !sleepers.equal(generators_.back()[0])) continue;
    for (nb::handle restore : nb::object(generators_.back()[1])) restore();
  }
  for (; !tensors_.empty(); tensors_.pop_back()) tensors_.back()();
}

}  // namespace fulmen::driver
