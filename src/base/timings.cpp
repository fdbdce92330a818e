#include "base/timings.h"

#include <algorithm>
#include <utility>

namespace fulmen {
namespace {

thread_local Timed* innermost = nullptr;

}  // namespace

Timed::Timed(std::string_view activity) : Timed(activity, innermost != nullptr ? innermost->timings_ : nullptr) {}

Timed::Timed(std::string_view activity, Timings* timings) : outer_(std::exchange(innermost, this)), timings_(timings) {
  if (timings == nullptr || activity.empty()) return;
  position_ = std::ranges::find(*timings, activity, &Timings::value_type::first) - timings->begin();
  if (position_ == std::ssize(*timings)) timings->emplace_back(activity, 0);
}

Timed::~Timed() {
  Clock::duration elapsed = Clock::now() - start_;
  innermost = outer_;
  if (outer_ != nullptr) outer_->inside_ += elapsed;
  if (position_ >= 0) (*timings_)[position_].second += std::chrono::duration<double>(elapsed - inside_).count();
}

}  // namespace fulmen
