#include "kernels/hopper_matmul/tiling.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace fulmen::kernels {
namespace {

constexpr int64_t kEpilogueBytes = 16 << 10;
constexpr int64_t kBarrierBytes = 16;
constexpr int64_t kMostStages = 8;

// The times below are fitted to `python -m benchmarks.templates` on an H100, within about 10%.
struct Tile {
  HopperTiling tiling;
  double step;  // For one stage, with every multiprocessor at work.
};
constexpr std::array kTiles = {
    Tile{{128, 192, true}, 0.501}, Tile{{192, 128, true}, 0.51},  Tile{{128, 256, false}, 0.7},
    Tile{{128, 160, true}, 0.44},  Tile{{128, 128, true}, 0.345}, Tile{{128, 96, true}, 0.267},
    Tile{{256, 64, true}, 0.368},  Tile{{64, 160, true}, 0.27},   Tile{{64, 128, true}, 0.23}};

// Blocks along M and N.
constexpr std::array<std::pair<int, int>, 3> kClusters = {{{1, 1}, {1, 2}, {2, 1}}};

constexpr double kLaunch = 2.7;
constexpr double kLaunchOfCluster = 0.5;
constexpr double kGainFromIdling = 0.3;  // Idle multiprocessors leave their power and bandwidth to the others.

// For an element of a tile, in one warpgroup.
constexpr double kPerStore = 10.5e-6;
constexpr double kPerInstruction = 15.8e-6;

// For the whole GPU, to bring one line from the L2 cache. Neighbouring blocks read the same lines of b at about the
// same time, which costs less. A line that is not aligned takes two requests.
constexpr double kPerLineOfA = 19.9e-6;
constexpr double kPerLineOfB = 6.2e-6;
constexpr double kPerUnalignedLine = 25.4e-6;
constexpr double kPerByte = 1 / 2.6e6;

constexpr double kPointwiseLaunch = 1.2;
constexpr double kPointwisePerByte = 1 / 2.9e6;
constexpr double kPointwisePerInstruction = 1 / 22e6;

double real(int64_t count) { return static_cast<double>(count); }

// Limits that are close to each other overlap imperfectly.
double slowest_of(std::initializer_list<double> times) {
  double total = 0;
  for (double time : times) total += std::pow(time, 4);
  return std::pow(total, 0.25);
}

double time_of(const HopperProblem& problem, const Tile& tile, int multiprocessors) {
  const HopperTiling& tiling = tile.tiling;
  int64_t tasks = divide_up(problem.m, tiling.m * tiling.cluster_m) * divide_up(problem.n, tiling.n * tiling.cluster_n);
  int64_t clusters = multiprocessors / tiling.cluster_blocks();
  int64_t waves = divide_up(tasks, clusters);
  double steps = real(divide_up(problem.k, kPanelSide) * problem.taps);
  double main_loop = steps * tile.step * (1 - kGainFromIdling * (1 - real(tasks) / real(waves * clusters)));
  double epilogue = real(tiling.m * divide_up(tiling.n, kPanelSide) * kPanelSide) *
                    (kPerStore + problem.epilogue.instructions * kPerInstruction);
  double on_chip = tiling.is_ping_pong ? std::max(real(waves) * main_loop + epilogue,
                                                  real(divide_up(waves, int64_t{2})) * (main_loop + epilogue))
                                       : real(waves) * (main_loop + epilogue / 2);
  double lines = real(tiling.m * tiling.cluster_m) * (problem.has_aligned_lines ? kPerLineOfA : kPerUnalignedLine) +
                 real(tiling.n * tiling.cluster_n) * (problem.has_aligned_lines ? kPerLineOfB : kPerUnalignedLine);
  double bytes = real(problem.m) * problem.bytes_of_row + 2 * problem.weights() * real(problem.taps) +
                 problem.elements() * problem.fused_bytes;
  return kLaunch + (tiling.cluster_blocks() > 1 ? kLaunchOfCluster : 0) +
         slowest_of({on_chip, real(tasks) * steps * lines, bytes * kPerByte});
}

}  // namespace

std::string HopperTiling::name() const {
  return cat(is_ping_pong ? "pingpong-" : "shared-", m, "x", n, "-", cluster_m, "x", cluster_n);
}

std::vector<HopperTiling> hopper_tilings(std::span<const HopperProblem> problems, const Gpu& gpu) {
  std::vector<HopperTiling> all;
  for (Tile tile : kTiles) {
    HopperTiling& tiling = tile.tiling;
    if (tiling.n % kPanelSide != 0 && !problems[0].is_b_k_major) continue;
    int64_t stage_bytes = (tiling.m + tiling.n) * kPanelSide * 2 + kBarrierBytes;
    tiling.stages = std::min(kMostStages, (gpu.shared_bytes - kEpilogueBytes) / stage_bytes);
    tiling.shared_bytes = tiling.stages * stage_bytes + kEpilogueBytes;
    for (auto [along_m, along_n] : kClusters) {
      if (along_m * along_n > gpu.multiprocessors) continue;
      tiling.cluster_m = along_m;
      tiling.cluster_n = along_n;
      tiling.time = 0;
      for (const HopperProblem& problem : problems) tiling.time += time_of(problem, tile, gpu.multiprocessors);
      all.push_back(tiling);
    }
  }
  std::ranges::stable_sort(all, {}, &HopperTiling::time);
  return all;
}

double separate_epilogue_time(const HopperProblem& problem) {
  if (problem.epilogue.bytes == 0) return 0;
  return kPointwiseLaunch + problem.elements() * slowest_of({problem.epilogue.bytes * kPointwisePerByte,
                                                             problem.epilogue.instructions * kPointwisePerInstruction});
}

}  // namespace fulmen::kernels
