#include "kernels/matmul/warpgroup_tiling.h"

#include <algorithm>
#include <array>

#include "kernels/matmul/library.h"
#include "kernels/matmul/short_matmul.h"

namespace fulmen::kernels {
namespace {

constexpr int64_t kLineBytes = 2 * kWarpgroupTileK;

// As measured on an H100.
struct Tile {
  int64_t m, stages;
  double step, fixed;
};
constexpr std::array kDenseTiles = {Tile{32, 10, 0.19, 1.7}, Tile{64, 8, 0.21, 1.7}, Tile{128, 6, 0.28, 4}};
constexpr std::array kPackedTiles = {Tile{32, 8, 0.52, 2}, Tile{64, 8, 0.58, 2}, Tile{128, 5, 0.63, 2},
                                     Tile{192, 4, 0.73, 5}, Tile{256, 4, 0.83, 5}};

// A cluster cannot span two groups of multiprocessors, so the larger ones use only a share of them.
struct Split {
  int64_t blocks, percent_used;
  double fixed;
};
constexpr std::array kSplits = {Split{1, 100, 0}, Split{2, 100, 1.4}, Split{3, 89, 1.8}, Split{4, 91, 1.8},
                                Split{6, 78, 2}};

// Set so that the estimate crosses the library's where, on an H100, the measured times did: at 16 MiB of weights.
constexpr double kShareOfBandwidth = 0.5;

constexpr int64_t kMostMeasuredM = 128;
constexpr int64_t kLeastMeasuredSide = 256;
constexpr int64_t kMostMeasuredKPerN = 8;

int64_t shared_bytes(const Tile& tile, const Packing& packing) {
  int64_t weight_tile = kWarpgroupTileN * kLineBytes;
  int64_t weights = tile.stages * weight_tile;
  if (packing) weights = 3 * weight_tile + (tile.stages - 1) * weight_tile / 16 * packing.format->bits;
  int64_t sums = tile.m * (kWarpgroupTileN + 4) * int64_t{sizeof(float)};
  return std::max(tile.stages * tile.m * kLineBytes + weights, sums);
}

}  // namespace

std::string WarpgroupTiling::name() const { return cat(m, "x", kWarpgroupTileN, "-splitk", split_k); }

std::vector<WarpgroupTiling> warpgroup_tilings(int64_t m, int64_t n_tiles, int64_t k, const Packing& packing,
                                               const Gpu& gpu) {
  int64_t steps = k / kWarpgroupTileK;
  std::vector<WarpgroupTiling> all;
  for (const Tile& tile : packing ? std::span<const Tile>(kPackedTiles) : std::span<const Tile>(kDenseTiles)) {
    for (const Split& split : kSplits) {
      int64_t clusters = gpu.multiprocessors * split.percent_used / 100 / split.blocks;
      if (split.blocks > steps || clusters == 0) continue;
      auto waves = static_cast<double>(divide_up(divide_up(m, tile.m) * n_tiles, clusters));
      double block_time = static_cast<double>(divide_up(steps, split.blocks)) * tile.step + tile.fixed + split.fixed;
      all.push_back({tile.m, split.blocks, tile.stages, shared_bytes(tile, packing), waves * block_time});
    }
  }
  std::ranges::stable_sort(all, {}, &WarpgroupTiling::time);
  return all;
}

double warpgroup_time(const MatmulSizes& sizes, const Packing& packing, const Gpu& gpu) {
  double bytes = sizes.weights() * (packing ? packing.format->bits / 8.0 : item_size(sizes.dtype));
  return std::max(warpgroup_tilings(sizes.m, divide_up(sizes.n, kWarpgroupTileN), sizes.k, packing, gpu)[0].time,
                  kEarlyLaunch + bytes / (gpu.bandwidth * kShareOfBandwidth));
}

bool has_warpgroup_estimate(const MatmulSizes& sizes) {
  return sizes.m > kMmaRows && sizes.m <= kMostMeasuredM && std::min(sizes.n, sizes.k) >= kLeastMeasuredSide &&
         sizes.k <= kMostMeasuredKPerN * sizes.n;
}

}  // namespace fulmen::kernels
