#include "kernels/matmul/hopper_tiling.h"

#include <algorithm>
#include <array>

#include "kernels/instance.h"

namespace fulmen::kernels {
namespace {

constexpr int64_t kSharedBytes = 227 << 10;
constexpr int64_t kEpilogueBytes = 16 << 10;
constexpr int64_t kBarrierBytes = 16;
constexpr int64_t kMostStages = 8;

// The times below are fitted to `python -m benchmarks.templates` on an H100 at its power limit, within about 6%.
struct Tile {
  MatmulTiling tiling;
  double step;  // For one stage, with every multiprocessor at work.
};
constexpr std::array kTiles = {Tile{{128, 192, true}, 0.617}, Tile{{192, 128, true}, 0.618},
                               Tile{{128, 256, false}, 0.775}, Tile{{128, 128, true}, 0.444},
                               Tile{{64, 128, true}, 0.306}};

// Blocks along M and N. With aligned lines they are equally fast, unless one of them leaves fewer idle.
constexpr std::array<std::pair<int, int>, 3> kClusters = {{{2, 1}, {1, 2}, {1, 1}}};

constexpr double kLaunch = 0.5;
constexpr double kGainFromIdling = 0.36;  // Idle multiprocessors leave their power and bandwidth to the others.

// For an element of a tile. An epilogue's instructions count even beside products, whose power they take.
constexpr double kPerStore = 90e-6;
constexpr double kPerInstruction = 3.2e-6;

// For the whole GPU. A line that is not aligned takes two requests, and the L2 cache then sets the pace.
constexpr double kPerUnalignedLine = 25.4e-6;
constexpr double kPerByte = 1 / 1.93e6;

// cuBLASLt's epilogue overlaps nothing, and costs about as much as this much more depth.
constexpr double kLibraryExtraDepth = 160;
constexpr double kLibraryLaunch = 1.6;
constexpr double kLibraryPerMultiplication = 1 / 2.6e6;  // On one multiprocessor.
constexpr double kPointwiseLaunch = 1;
constexpr double kPointwisePerByte = 1 / 3.2e6;

double real(int64_t count) { return static_cast<double>(count); }

int64_t stage_bytes(const MatmulTiling& tiling) { return (tiling.m + tiling.n) * kPanelSide * 2 + kBarrierBytes; }

double time_of(const MatmulSizes& problem, const Tile& tile, int multiprocessors) {
  const MatmulTiling& tiling = tile.tiling;
  int64_t tasks = divide_up(problem.m, tiling.m * tiling.cluster_m) * divide_up(problem.n, tiling.n * tiling.cluster_n);
  int64_t clusters = multiprocessors / tiling.cluster_blocks();
  double waves = real(divide_up(tasks, clusters));
  double steps = real(divide_up(problem.k, kPanelSide));
  double idle_share = 1 - real(tasks) / (waves * real(clusters));
  double products = steps * tile.step * (1 - kGainFromIdling * idle_share);
  double arithmetic = real(tiling.m * tiling.n) * problem.epilogue.instructions * kPerInstruction;
  double epilogue = real(tiling.m * tiling.n) * kPerStore + arithmetic;
  double between_tiles = tiling.is_ping_pong ? std::max(arithmetic, epilogue - products / 2) : epilogue;
  double lines = real(tasks) * steps * real(tiling.m * tiling.cluster_m + tiling.n * tiling.cluster_n);
  double bytes =
      2 * real(problem.m + problem.n) * real(problem.k) + real(problem.m) * real(problem.n) * problem.fused_bytes;
  return kLaunch + std::max({waves * products + (waves - 1) * between_tiles + epilogue, bytes * kPerByte,
                             problem.has_aligned_lines ? 0 : lines * kPerUnalignedLine});
}

}  // namespace

int64_t MatmulTiling::stages() const {
  return std::min(kMostStages, (kSharedBytes - kEpilogueBytes) / stage_bytes(*this));
}

int64_t MatmulTiling::shared_bytes() const { return stages() * stage_bytes(*this) + kEpilogueBytes; }

std::string MatmulTiling::name() const {
  return cat(is_ping_pong ? "pingpong-" : "shared-", m, "x", n, "-", cluster_m, "x", cluster_n);
}

std::vector<MatmulChoice> matmul_tilings(std::span<const MatmulSizes> problems, int multiprocessors) {
  std::vector<MatmulChoice> all;
  for (Tile tile : kTiles) {
    for (auto [along_m, along_n] : kClusters) {
      if (along_m * along_n > multiprocessors) continue;
      tile.tiling.cluster_m = along_m;
      tile.tiling.cluster_n = along_n;
      double time = 0;
      for (const MatmulSizes& problem : problems) time += time_of(problem, tile, multiprocessors);
      all.push_back({tile.tiling, time});
    }
  }
  return all;
}

MatmulChoice choose_matmul_tiling(std::span<const MatmulSizes> problems, int multiprocessors) {
  return std::ranges::min(matmul_tilings(problems, multiprocessors), {}, &MatmulChoice::time);
}

double library_time(const MatmulSizes& problem, int multiprocessors) {
  double elements = real(problem.m) * real(problem.n);
  double time =
      kLibraryLaunch + elements * (real(problem.k) + kLibraryExtraDepth) * kLibraryPerMultiplication / multiprocessors;
  return problem.epilogue.bytes == 0 ? time
                                     : time + kPointwiseLaunch + elements * problem.epilogue.bytes * kPointwisePerByte;
}

}  // namespace fulmen::kernels
