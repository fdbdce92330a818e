#include "runtime/autotuner.h"

#include <gtest/gtest.h>

#include <deque>

namespace fulmen {
namespace {

struct Outcome {
  std::optional<size_t> winner;
  std::vector<int> starts;
};

// Each time arrives `delay` launches after its start.
Outcome hold(size_t choices, const std::function<double(size_t choice, int launch)>& seconds, int delay = 0) {
  Autotuner autotuner(choices);
  std::vector<int> starts(choices);
  std::deque<std::pair<size_t, int>> due;
  for (int launch = 0; launch < 1000 && !autotuner.winner(); ++launch) {
    if (std::optional<size_t> choice = autotuner.next()) {
      ++starts[*choice];
      due.emplace_back(*choice, launch);
    }
    for (; !due.empty() && due.front().second + delay <= launch; due.pop_front())
      autotuner.report(due.front().first, seconds(due.front().first, due.front().second));
  }
  return {autotuner.winner(), starts};
}

TEST(Autotuner, TheFastestWinsAndASlowChoiceLeavesEarly) {
  for (int delay : {0, 1, 100}) {
    Outcome outcome = hold(
        4,
        [](size_t choice, int) {
          return std::array{1.0, 2.0, 0.9, 0.92}[choice];
        },
        delay);
    EXPECT_EQ(outcome.winner, 2U);
    EXPECT_EQ(outcome.starts, (std::vector{15, 3, 15, 15}));
  }
}

TEST(Autotuner, TheDefaultStaysUnlessItIsClearlyBeaten) {
  EXPECT_EQ(hold(2, [](size_t choice, int) { return choice == 0 ? 1.0 : 0.99; }).winner, 0U);
  EXPECT_EQ(hold(1, [](size_t, int) { return 1.0; }).starts, std::vector{0});
}

TEST(Autotuner, AFirstLaunchThatLoadsItsKernelDoesNotDecide) {
  auto seconds = [](size_t choice, int launch) { return choice == 0 ? 1 : launch < 2 ? 100 : 0.9; };
  EXPECT_EQ(hold(2, seconds).winner, 1U);
}

}  // namespace
}  // namespace fulmen
