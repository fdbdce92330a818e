#include "driver/guesses.h"

namespace fulmen::driver {
namespace {

constexpr size_t kRepeatsBeforeGuessing = 2;

}  // namespace

bool Guesses::guess(const StageRef& stage) {
  static nb::handle start_reading = torch::api("start_reading_truth");
  if (!stage->call || stage->truth_repeats < kRepeatsBeforeGuessing) return false;
  nb::object read = start_reading(stage->call->tested_tensor(call_.slots));
  if (read.is_none()) return false;
  open_.push_back({call_.path.size(), std::move(read)});
  call_.path.push_back({stage, EagerCall::outcome_of(nb::bool_(stage->last_truth), {})});
  return true;
}

bool Guesses::confirm() {
  for (const auto& [position, read] : std::exchange(open_, {})) {
    nb::object truth = read();
    Visit visit = call_.path[position];
    visit.stage->note_truth(truth);
    call_.release(*visit.stage);
    if (truth.is(visit.outcome.result)) continue;
    call_.path.resize(position);
    call_.path.push_back({visit.stage, EagerCall::outcome_of(truth, {})});
    return false;
  }
  return true;
}

}  // namespace fulmen::driver
