#include "kernels/hopper_matmul/tiling.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace fulmen::kernels {
namespace {

constexpr int64_t kEpilogueBytes = 16 << 10;
constexpr int64_t kBarrierBytes = 16;
constexpr int64_t kMostStages = 16;

// What a consumer has for its rounded sums, what is loaded ahead and any partners. With more, it would spill.
constexpr int64_t kRegistersForData = 160;
constexpr int64_t kRegistersOfPartners = 32;

// Only such tiles gain from split-K, and they gain nothing from multicast.
constexpr int64_t kMostElementsOfSmallTile = int64_t{64} * 128;

// The times below are fitted to `python -m benchmarks.templates` on an H100, within about 10%.
struct Tile {
  HopperTiling tiling;
  double step;  // For one stage, with every multiprocessor at work.
};
constexpr std::array kTiles = {
    Tile{{128, 192, true}, 0.501}, Tile{{192, 128, true}, 0.51},  Tile{{128, 256, false}, 0.7},
    Tile{{128, 160, true}, 0.44},  Tile{{128, 128, true}, 0.345}, Tile{{128, 96, true}, 0.267},
    Tile{{256, 64, true}, 0.368},  Tile{{64, 160, true}, 0.26},   Tile{{64, 128, true}, 0.21},
    Tile{{64, 64, true}, 0.145},   Tile{{64, 32, true}, 0.12}};

// A cluster cannot span two groups of multiprocessors, so the larger ones use only a share of them.
struct Cluster {
  int64_t along_m, along_n, along_k, percent_used;
};
constexpr std::array kClusters = {Cluster{1, 1, 1, 100}, Cluster{1, 2, 1, 100}, Cluster{2, 1, 1, 100},
                                  Cluster{1, 1, 2, 100}, Cluster{1, 1, 3, 89},  Cluster{1, 1, 4, 91}};

constexpr double kLaunch = 2.3;
constexpr double kLaunchOfCluster = 0.5;
constexpr double kAddingOfSplits = 0.3;
constexpr double kAddingPerElement = 2.3e-4;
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
  for (double time : times) total += time * time * time * time;
  return std::sqrt(std::sqrt(total));
}

// Of all members together.
struct Work {
  int64_t tasks = 0;  // Each is for one cluster.
  double steps = 0, instructions = 0, bytes = 0, lines = 0;
};

Work work_of(const HopperProblem& problem, const HopperTiling& tiling) {
  Work work;
  for (const HopperProblem::Member& member : problem.members) {
    int64_t rows = tiling.m * tiling.cluster_m;
    int64_t columns = tiling.n * tiling.cluster_n;
    // The last tile of a group is half empty, on average.
    int64_t row_tiles =
        divide_up(member.m, rows) + (problem.has_groups_of_rows ? std::min(problem.groups, member.m) / 2 : 0);
    int64_t tasks = row_tiles * divide_up(member.n, columns) * member.matrices;
    work.tasks += tasks;
    work.steps += real(tasks) * member.steps;
    work.instructions += real(tasks) * member.instructions;
    work.bytes += real(member.m * member.matrices) * member.bytes_of_row + member.bytes_of_weights;
    work.lines += real(tasks) * member.steps *
                  (real(std::min(rows, member.m)) * (problem.has_aligned_lines ? kPerLineOfA : kPerUnalignedLine) +
                   real(std::min(columns, member.n)) * (problem.has_aligned_lines ? kPerLineOfB : kPerUnalignedLine));
  }
  return work;
}

double time_of(const HopperProblem& problem, const Tile& tile, int64_t clusters, int multiprocessors) {
  const HopperTiling& tiling = tile.tiling;
  Work work = work_of(problem, tiling);
  double tasks = real(std::max<int64_t>(work.tasks, 1));
  double waves = std::ceil(tasks / real(clusters));
  double busy_share = tasks * real(tiling.cluster_blocks()) / (waves * multiprocessors);
  double main_loop = work.steps / tasks / real(tiling.splits) * tile.step * (1 - kGainFromIdling * (1 - busy_share));
  double epilogue = real(tiling.m * divide_up(tiling.n, kPanelSide) * kPanelSide) *
                    (kPerStore + work.instructions / tasks * kPerInstruction);
  double on_chip = waves * (main_loop + epilogue / 2);
  if (tiling.splits > 1) {
    on_chip =
        waves * (kLaunch + main_loop + epilogue + kAddingOfSplits + real(tiling.m * tiling.n) * kAddingPerElement) -
        kLaunch;
  } else if (tiling.is_ping_pong) {
    on_chip = std::max(waves * main_loop + epilogue, std::ceil(waves / 2) * (main_loop + epilogue));
  }
  return kLaunch + (tiling.cluster_m * tiling.cluster_n > 1 ? kLaunchOfCluster : 0) +
         slowest_of({on_chip, work.lines, work.bytes * kPerByte});
}

bool suits(const HopperTiling& tiling, const HopperProblem& problem) {
  int64_t unit = std::max<int64_t>(problem.is_b_k_major ? 16 : kPanelSide, 2 * problem.mirror);
  int64_t registers = tiling.m * tiling.n / (tiling.is_ping_pong ? 256 : 512) + problem.loaded_registers +
                      (problem.weights > 1 || problem.mirror != 0 ? kRegistersOfPartners : 0);
  bool is_small = tiling.m * tiling.n <= kMostElementsOfSmallTile;
  bool suits_cluster = is_small ? tiling.splits <= problem.most_splits &&
                                      (tiling.cluster_blocks() == tiling.splits || !problem.has_aligned_lines)
                                : tiling.splits == 1;
  return tiling.n / problem.weights % unit == 0 && registers <= kRegistersForData && suits_cluster &&
         !(problem.has_groups_of_rows && tiling.cluster_m > 1);
}

}  // namespace

std::string HopperTiling::name() const {
  return cat(is_ping_pong ? "pingpong-" : "shared-", m, "x", n, "-",
             splits > 1 ? cat("splitk", splits) : cat(cluster_m, "x", cluster_n));
}

std::vector<HopperTiling> hopper_tilings(std::span<const HopperProblem> problems, const Gpu& gpu) {
  std::vector<HopperTiling> all;
  int64_t table_bytes = problems[0].groups > 0 ? 2 * (problems[0].groups + 2) * int64_t{sizeof(int32_t)} : 0;
  for (Tile tile : kTiles) {
    HopperTiling& tiling = tile.tiling;
    int64_t stage_bytes = (tiling.m + tiling.n) * kPanelSide * 2 + kBarrierBytes;
    tiling.stages = std::min(kMostStages, (gpu.shared_bytes - kEpilogueBytes - table_bytes) / stage_bytes);
    tiling.shared_bytes = tiling.stages * stage_bytes + kEpilogueBytes + table_bytes;
    for (const Cluster& cluster : kClusters) {
      tiling.cluster_m = cluster.along_m;
      tiling.cluster_n = cluster.along_n;
      tiling.splits = cluster.along_k;
      int64_t clusters = gpu.multiprocessors * cluster.percent_used / 100 / tiling.cluster_blocks();
      if (clusters == 0 || !suits(tiling, problems[0])) continue;
      tiling.time = 0;
      for (const HopperProblem& problem : problems)
        tiling.time += time_of(problem, tile, clusters, gpu.multiprocessors);
      all.push_back(tiling);
    }
  }
  std::ranges::stable_sort(all, {}, &HopperTiling::time);
  return all;
}

double hopper_time(int64_t m, int64_t n, int64_t k, int64_t parts, const Gpu& gpu) {
  int64_t matrices = std::max<int64_t>(parts, 1);
  int64_t steps = divide_up(k, kPanelSide * matrices);
  double bytes_of_row = real(2 * k / matrices + (parts > 0 ? 4 : 2) * n);
  HopperProblem problem{.members = {{m, n, matrices, real(steps), 0, bytes_of_row, real(2 * n * k)}},
                        .is_b_k_major = false,
                        .most_splits = parts > 0 ? 1 : steps};
  return hopper_tilings({&problem, 1}, gpu)[0].time;
}

double separate_epilogue_time(const EpilogueCost& cost, double elements) {
  return kPointwiseLaunch +
         elements * slowest_of({cost.bytes * kPointwisePerByte, cost.instructions * kPointwisePerInstruction});
}

}  // namespace fulmen::kernels
