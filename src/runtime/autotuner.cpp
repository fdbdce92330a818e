#include "runtime/autotuner.h"

#include <algorithm>

namespace fulmen {
namespace {

// A short round comes first, so that a slow choice costs little.
constexpr size_t kTimesAtFirst = 3;
constexpr size_t kTimesInAll = 15;
constexpr double kSlowestToQualify = 1.06;
constexpr double kLeadOverDefault = 1.015;

}  // namespace

Autotuner::Autotuner(size_t choices) : choices_(choices), times_wanted_(kTimesAtFirst) {
  if (choices <= 1) winner_ = 0;
}

// The order within a round is random, or a choice could fall on the same place of every training step.
std::optional<size_t> Autotuner::next() {
  std::vector<size_t> waiting;
  size_t fewest = times_wanted_;
  for (const Choice& choice : choices_) fewest = choice.is_out ? fewest : std::min(fewest, choice.starts);
  if (winner_ || fewest == times_wanted_) return std::nullopt;
  for (size_t i = 0; i < choices_.size(); ++i) {
    if (!choices_[i].is_out && choices_[i].starts == fewest) waiting.push_back(i);
  }
  size_t chosen = waiting[random_() % waiting.size()];
  ++choices_[chosen].starts;
  return chosen;
}

void Autotuner::report(size_t choice, double seconds) {
  choices_[choice].times.push_back(seconds);
  auto has_finished = [&](const Choice& other) { return other.is_out || other.times.size() == times_wanted_; };
  if (std::ranges::all_of(choices_, has_finished)) judge();
}

double Autotuner::median(size_t choice) const {
  std::vector<double> times = choices_[choice].times;
  std::ranges::sort(times);
  return times[times.size() / 2];
}

void Autotuner::judge() {
  size_t best = 0;
  for (size_t i = 1; i < choices_.size(); ++i) best = !choices_[i].is_out && median(i) < median(best) ? i : best;
  for (size_t i = 1; i < choices_.size(); ++i) choices_[i].is_out |= median(i) > kSlowestToQualify * median(best);
  bool has_rivals = std::ranges::count(choices_, false, &Choice::is_out) > 1;
  if (times_wanted_ == kTimesInAll || !has_rivals) winner_ = median(0) > kLeadOverDefault * median(best) ? best : 0;
  times_wanted_ = kTimesInAll;
}

}  // namespace fulmen
