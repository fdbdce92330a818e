#include "driver/stages/journal.h"

#include <utility>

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

void Journal::save_arrays(nb::handle arguments) {
  if (can_undo_) add(keeps_all_tensors() ? torch::bridge().snapshot_arrays(arguments) : nb::none());
}

void Journal::save_parts(nb::handle parts) {
  if (can_undo_) add(torch::bridge().snapshot_parts(parts, most_bytes()));
}

void Journal::save_generators(const std::vector<nb::object>& arguments) {
  if (!can_undo_) return;
  Draws draws{ThreadActivity::now(), torch::to_list(arguments)};
  draws.before = torch::bridge().generator_restorers(draws.arguments);
  generators_.push_back(std::move(draws));
}

void Journal::end_draws() {
  if (generators_.empty() || std::exchange(generators_.back().have_ended, true)) return;
  Draws& draws = generators_.back();
  if (draws.activity.threads == 0) return;
  nb::object after = torch::bridge().generator_restorers(draws.arguments);
  if (ThreadActivity::now() == draws.activity) draws.after = std::move(after);
}

bool Journal::Draws::is_undisturbed() const {
  constexpr int kAttempts = 4;  // A thread may wake while the states are compared.
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    ThreadActivity latest = ThreadActivity::now();
    if (latest == activity) return true;
    if (!after.is_valid() || !torch::bridge().same_states(after, torch::bridge().generator_restorers(arguments)))
      return false;
    if (ThreadActivity::now() == latest) return true;
  }
  return false;
}

// The generators' restorers are C code, so no thread can wake after the check.
void Journal::undo() {
  for (; !generators_.empty(); generators_.pop_back()) {
    if (!generators_.back().is_undisturbed()) continue;
    for (nb::handle restore : generators_.back().before) restore();
  }
  for (; !tensors_.empty(); tensors_.pop_back()) tensors_.back()();
}

}  // namespace fulmen::driver
