#include "kernels/matmul/hopper_tiling.h"

#include <algorithm>
#include <array>

namespace fulmen::kernels {
namespace {

constexpr int64_t kEpilogueBytes = 16 << 10;
constexpr int64_t kBarrierBytes = 16;
constexpr int64_t kMostStages = 8;

// The times below are fitted to `python -m benchmarks.templates` on an H100 at its power limit, within about 6%.
struct Tile {
  HopperTiling tiling;
  double step;  // For one stage, with every multiprocessor at work.
};
constexpr std::array kTiles = {Tile{{128, 192, true}, 0.617}, Tile{{192, 128, true}, 0.618},
                               Tile{{128, 256, false}, 0.775}, Tile{{128, 128, true}, 0.444},
                               Tile{{64, 128, true}, 0.306}};

// Blocks along M and N. With aligned lines they are equally fast, unless one of them leaves fewer idle.
constexpr std::array<std::pair<int, int>, 3> kClusters = {{{2, 1}, {1, 2}, {1, 1}}};

constexpr double kLaunch = 0.5;
constexpr double kGainFromIdling = 0.36;  // Idle multiprocessors leave their power and bandwidth to the others.

// For an element of a tile. An epilogue's instructions count even beside the main loop, whose power they take.
constexpr double kPerStore = 90e-6;
constexpr double kPerInstruction = 3.2e-6;

// For the whole GPU. A line that is not aligned takes two requests, and the L2 cache then sets the pace.
constexpr double kPerUnalignedLine = 25.4e-6;
constexpr double kPerByte = 1 / 1.93e6;

constexpr double kPointwiseLaunch = 1;
constexpr double kPointwisePerByte = 1 / 3.2e6;

double real(int64_t count) { return static_cast<double>(count); }

double time_of(const HopperProblem& problem, const Tile& tile, int multiprocessors) {
  const HopperTiling& tiling = tile.tiling;
  int64_t tasks = divide_up(problem.m, tiling.m * tiling.cluster_m) * divide_up(problem.n, tiling.n * tiling.cluster_n);
  int64_t clusters = multiprocessors / tiling.cluster_blocks();
  double waves = real(divide_up(tasks, clusters));
  double steps = real(divide_up(problem.k, kPanelSide));
  double idle_share = 1 - real(tasks) / (waves * real(clusters));
  double main_loop = steps * tile.step * (1 - kGainFromIdling * idle_share);
  double arithmetic = real(tiling.m * tiling.n) * problem.epilogue.instructions * kPerInstruction;
  double epilogue = real(tiling.m * tiling.n) * kPerStore + arithmetic;
  double between_tiles = tiling.is_ping_pong ? std::max(arithmetic, epilogue - main_loop / 2) : epilogue;
  double lines = real(tasks) * steps * real(tiling.m * tiling.cluster_m + tiling.n * tiling.cluster_n);
  double bytes = 2 * real(problem.m + problem.n) * real(problem.k) + problem.elements() * problem.fused_bytes;
  return kLaunch + std::max({waves * main_loop + (waves - 1) * between_tiles + epilogue, bytes * kPerByte,
                             problem.has_aligned_lines ? 0 : lines * kPerUnalignedLine});
}

}  // namespace

std::string HopperTiling::name() const {
  return cat(is_ping_pong ? "pingpong-" : "shared-", m, "x", n, "-", cluster_m, "x", cluster_n);
}

std::vector<HopperTiling> hopper_tilings(std::span<const HopperProblem> problems, const Gpu& gpu) {
  std::vector<HopperTiling> all;
  for (Tile tile : kTiles) {
    HopperTiling& tiling = tile.tiling;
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
  return kPointwiseLaunch + problem.elements() * problem.epilogue.bytes * kPointwisePerByte;
}

}  // namespace fulmen::kernels
