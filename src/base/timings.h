#pragma once

#include <chrono>
#include <string>
#include <vector>

namespace fulmen {

// The seconds spent on each activity of compilation, in the order in which they first began.
using Timings = std::vector<std::pair<std::string, double>>;

// Times an activity on this thread, leaving out the activities inside it. One with no name is not recorded.
class Timed {
 public:
  // Adds to the timings of the enclosing activity, if there is one.
  explicit Timed(std::string_view activity);
  Timed(std::string_view activity, Timings* timings);
  Timed(const Timed&) = delete;
  Timed& operator=(const Timed&) = delete;
  ~Timed();

 private:
  using Clock = std::chrono::steady_clock;

  Timed* outer_;
  Timings* timings_;
  ptrdiff_t position_ = -1;
  Clock::time_point start_ = Clock::now();
  Clock::duration inside_{};
};

}  // namespace fulmen
