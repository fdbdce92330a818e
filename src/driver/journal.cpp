#include "driver/journal.h"

namespace fulmen::driver {

void Journal::save_tensors(const std::vector<nb::object>& tensors) {
  static nb::handle snapshot = torch::api("snapshot_tensors");
  if (tensors.empty() || !can_undo_) return;
  nb::object restore = snapshot(torch::to_list(tensors), is_thorough_);
  if (restore.is_none()) return give_up();
  restorers_.push_back(restore);
}

void Journal::save_generators(const std::vector<nb::object>& arguments) {
  static nb::handle snapshot = torch::api("snapshot_generators");
  if (can_undo_) restorers_.push_back(snapshot(torch::to_list(arguments)));
}

void Journal::undo() {
  for (; !restorers_.empty(); restorers_.pop_back()) restorers_.back()();
}

}  // namespace fulmen::driver
