#pragma once

#include <cstddef>
#include <optional>
#include <random>
#include <vector>

namespace fulmen {

// Finds the fastest of several ways to do one job, from times that are noisy and that arrive late.
// Choice 0 is the default, and stays unless another is clearly faster.
class Autotuner {
 public:
  explicit Autotuner(size_t choices);

  // The choice to time next. None if the times that are still due may decide.
  std::optional<size_t> next();

  void report(size_t choice, double seconds);
  std::optional<size_t> winner() const { return winner_; }

 private:
  struct Choice {
    size_t starts = 0;
    std::vector<double> times;
    bool is_out = false;
  };

  double median(size_t choice) const;
  void judge();

  std::vector<Choice> choices_;
  std::optional<size_t> winner_;
  std::minstd_rand random_;
  size_t times_wanted_;
};

}  // namespace fulmen
