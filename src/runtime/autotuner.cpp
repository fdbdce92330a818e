#include "runtime/autotuner.h"

#include <algorithm>

namespace fulmen {
namespace {

// A short heat comes first, so that a slow entrant costs little.
constexpr size_t kTimesInHeat = 3;
constexpr size_t kTimesInAll = 15;
constexpr double kSlowestToQualify = 1.06;
constexpr double kLeadOverDefault = 1.015;

}  // namespace

Contest::Contest(size_t entrants) : entrants_(entrants), times_wanted_(kTimesInHeat) {
  if (entrants <= 1) winner_ = 0;
}

// The order within a round is random, or an entrant could fall on the same place of every training step.
std::optional<size_t> Contest::next() {
  std::vector<size_t> waiting;
  size_t fewest = times_wanted_;
  for (const Entrant& entrant : entrants_) fewest = entrant.is_out ? fewest : std::min(fewest, entrant.starts);
  if (winner_ || fewest == times_wanted_) return std::nullopt;
  for (size_t i = 0; i < entrants_.size(); ++i) {
    if (!entrants_[i].is_out && entrants_[i].starts == fewest) waiting.push_back(i);
  }
  size_t chosen = waiting[random_() % waiting.size()];
  ++entrants_[chosen].starts;
  return chosen;
}

void Contest::report(size_t entrant, double seconds) {
  entrants_[entrant].times.push_back(seconds);
  auto has_finished = [&](const Entrant& other) { return other.is_out || other.times.size() == times_wanted_; };
  if (std::ranges::all_of(entrants_, has_finished)) judge();
}

double Contest::median(size_t entrant) const {
  std::vector<double> times = entrants_[entrant].times;
  std::ranges::sort(times);
  return times[times.size() / 2];
}

void Contest::judge() {
  size_t best = 0;
  for (size_t i = 1; i < entrants_.size(); ++i) best = !entrants_[i].is_out && median(i) < median(best) ? i : best;
  for (size_t i = 1; i < entrants_.size(); ++i) entrants_[i].is_out |= median(i) > kSlowestToQualify * median(best);
  bool has_rivals = std::ranges::count(entrants_, false, &Entrant::is_out) > 1;
  if (times_wanted_ == kTimesInAll || !has_rivals) winner_ = median(0) > kLeadOverDefault * median(best) ? best : 0;
  times_wanted_ = kTimesInAll;
}

}  // namespace fulmen
