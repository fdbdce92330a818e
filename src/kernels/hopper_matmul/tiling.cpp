#include "kernels/hopper_matmul/tiling.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace fulmen::kernels {
namespace {

using enum HopperTiling::Consumers;

constexpr int64_t kBytesOfWarpgroup = 8 << 10;
constexpr int64_t kBarrierBytes = 16;
constexpr int64_t kReservedBytes = 1 << 10;  // For each block.
constexpr int64_t kMostStages = 8;

// The times below are fitted to `python -m benchmarks.templates` on an H100, within about 10%.
struct Tile {
  HopperTiling tiling;
  double step;  // For one stage, with every multiprocessor at work.
};
constexpr std::array kTiles = {
    Tile{{128, 192, kPingPong}, 0.501}, Tile{{192, 128, kPingPong}, 0.51},  Tile{{128, 256, kShared}, 0.7},
    Tile{{128, 160, kPingPong}, 0.44},  Tile{{128, 128, kPingPong}, 0.345}, Tile{{128, 96, kPingPong}, 0.267},
    Tile{{256, 64, kPingPong}, 0.368},  Tile{{64, 160, kPingPong}, 0.27},   Tile{{64, 128, kPingPong}, 0.23},
    Tile{{64, 32, kSolo, 2}, 0.1},      Tile{{64, 64, kSolo, 2}, 0.14},     Tile{{64, 128, kSolo, 2}, 0.23},
    Tile{{128, 64, kSolo, 2}, 0.23},    Tile{{128, 128, kSolo, 2}, 0.37},   Tile{{64, 128, kSolo, 1}, 0.24},
    Tile{{64, 64, kSolo, 1}, 0.15},     Tile{{128, 128, kSolo, 1}, 0.38}};

// Blocks along M, N and K.
constexpr std::array<std::array<int, 3>, 7> kClusters = {
    {{1, 1, 1}, {1, 2, 1}, {2, 1, 1}, {1, 1, 2}, {1, 1, 3}, {1, 1, 4}, {1, 1, 8}}};

constexpr double kLaunch = 2.7;
constexpr double kLaunchOfCluster = 0.5;
constexpr double kAddingOfSplits = 0.6;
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
    int64_t row_tiles = divide_up(member.m, rows) + (problem.has_groups_of_rows ? std::min(problem.groups, member.m) / 2 : 0);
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

double time_of(const HopperProblem& problem, const Tile& tile, int multiprocessors) {
  const HopperTiling& tiling = tile.tiling;
  Work work = work_of(problem, tiling);
  double tasks = real(std::max<int64_t>(work.tasks, 1));
  int64_t clusters = multiprocessors / tiling.cluster_blocks();
  double waves = std::ceil(tasks / real(clusters));
  double main_loop = work.steps / tasks / real(tiling.splits) * tile.step *
                     (1 - kGainFromIdling * (1 - tasks / (waves * real(clusters))));
  double epilogue = real(tiling.m * divide_up(tiling.n, kPanelSide) * kPanelSide) *
                    (kPerStore + work.instructions / tasks * kPerInstruction);
  bool overlaps = tiling.consumers == kPingPong || tiling.resident_blocks > 1;
  double on_chip = overlaps ? std::max(waves * main_loop + epilogue, std::ceil(waves / 2) * (main_loop + epilogue))
                            : waves * (main_loop + epilogue / (tiling.consumers == kShared ? 2 : 1));
  return kLaunch + (tiling.cluster_blocks() > 1 ? kLaunchOfCluster : 0) +
         (tiling.splits > 1 ? kAddingOfSplits * waves : 0) + slowest_of({on_chip, work.lines, work.bytes * kPerByte});
}

bool suits(const HopperTiling& tiling, const HopperProblem& problem) {
  int64_t width = tiling.n / problem.weights;
  int64_t unit = std::max<int64_t>(problem.is_b_k_major ? 16 : kPanelSide, 2 * problem.mirror);
  return width % unit == 0 && !(problem.has_groups_of_rows && tiling.cluster_m > 1) &&
         (tiling.splits == 1 || (tiling.consumers == kSolo && tiling.splits <= problem.most_splits));
}

}  // namespace

std::string HopperTiling::name() const {
  const char* kind = consumers == kPingPong ? "pingpong" : consumers == kShared ? "shared" : resident_blocks == 1 ? "deep" : "solo";
  return cat(kind, "-", m, "x", n, "-", splits > 1 ? cat("splitk", splits) : cat(cluster_m, "x", cluster_n));
}

std::vector<HopperTiling> hopper_tilings(std::span<const HopperProblem> problems, const Gpu& gpu) {
  std::vector<HopperTiling> all;
  int64_t table_bytes = problems[0].groups > 0 ? 2 * (problems[0].groups + 2) * int64_t{sizeof(int32_t)} : 0;
  for (Tile tile : kTiles) {
    HopperTiling& tiling = tile.tiling;
    int64_t stage_bytes = (tiling.m + tiling.n) * kPanelSide * 2 + kBarrierBytes;
    int64_t other_bytes = kBytesOfWarpgroup * (tiling.consumers == kSolo ? 1 : 2) + table_bytes;
    int64_t room = (gpu.shared_bytes + kReservedBytes) / tiling.resident_blocks - kReservedBytes;
    tiling.stages = std::min(kMostStages, (room - other_bytes) / stage_bytes);
    tiling.shared_bytes = tiling.stages * stage_bytes + other_bytes;
    for (auto [along_m, along_n, along_k] : kClusters) {
      tiling.cluster_m = along_m;
      tiling.cluster_n = along_n;
      tiling.splits = along_k;
      if (tiling.cluster_blocks() > gpu.multiprocessors || !suits(tiling, problems[0])) continue;
      tiling.time = 0;
      for (const HopperProblem& problem : problems) tiling.time += time_of(problem, tile, gpu.multiprocessors);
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
