#include "driver/stages/journal.h"

#include "torch/bridge.h"

namespace fulmen::driver {

nb::object Journal::most_bytes() const {
  return is_thorough_ ? nb::none() : nb::object(nb::int_(kMostBytesOnAWarmCall));
}

void Journal::add(nb::object restore) {
  if (restore.is_none()) return give_up();
  restorers_.push_back(std::move(restore));
}

void Journal::save_tensors(const std::vector<nb::object>& tensors) {
  if (!tensors.empty() && can_undo_) add(torch::bridge().snapshot_tensors(torch::to_list(tensors), most_bytes()));
}

void Journal::save_operands(nb::handle function, nb::handle args, const std::vector<nb::object>& tensors) {
  if (!tensors.empty() && can_undo_)
    add(torch::bridge().snapshot_operands(function, args, torch::to_list(tensors), most_bytes()));
}

void Journal::save_parts(nb::handle parts, bool of_any_size) {
  if (can_undo_) add(torch::bridge().snapshot_parts(parts, most_bytes(), of_any_size));
}

void Journal::save_generators(const std::vector<nb::object>& arguments) {
  if (can_undo_) restorers_.push_back(torch::bridge().snapshot_generators(torch::to_list(arguments)));
}

void Journal::undo() {
  for (; !restorers_.empty(); restorers_.pop_back()) restorers_.back()();
}

}  // namespace fulmen::driver
