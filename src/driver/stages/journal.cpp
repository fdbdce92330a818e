#include "driver/stages/journal.h"

namespace fulmen::driver {

nb::object Journal::most_bytes() const {
  return is_thorough_ ? nb::none() : nb::object(nb::int_(kMostBytesOnAWarmCall));
}

void Journal::add(nb::object restore) {
  if (restore.is_none()) return give_up();
  restorers_.push_back(std::move(restore));
}

void Journal::save_tensors(const std::vector<nb::object>& tensors) {
  static nb::handle snapshot = torch::api("snapshot_tensors");
  if (!tensors.empty() && can_undo_) add(snapshot(torch::to_list(tensors), most_bytes()));
}

void Journal::save_operands(nb::handle function, nb::handle args, const std::vector<nb::object>& tensors) {
  static nb::handle snapshot = torch::api("snapshot_operands");
  if (!tensors.empty() && can_undo_) add(snapshot(function, args, torch::to_list(tensors), most_bytes()));
}

void Journal::save_parts(nb::handle parts, bool of_any_size) {
  static nb::handle snapshot = torch::api("snapshot_parts");
  if (can_undo_) add(snapshot(parts, most_bytes(), of_any_size));
}

void Journal::save_generators(const std::vector<nb::object>& arguments) {
  static nb::handle snapshot = torch::api("snapshot_generators");
  if (can_undo_) restorers_.push_back(snapshot(torch::to_list(arguments)));
}

void Journal::undo() {
  for (; !restorers_.empty(); restorers_.pop_back()) restorers_.back()();
}

}  // namespace fulmen::driver
