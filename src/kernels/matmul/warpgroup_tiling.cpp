#include "kernels/matmul/warpgroup_tiling.h"

#include <algorithm>
#include <array>

#include "kernels/matmul/operands.h"

namespace fulmen::kernels {
namespace {

constexpr int64_t kRowBytes = 2 * kWarpgroupDepth;
constexpr int64_t kMostRowsOfClass = 2048;

// Times are in microseconds, as measured on an H100.
struct Tile {
  int64_t rows, stages;
  double step, fixed;
};
constexpr std::array kPlainTiles = {Tile{32, 10, 0.19, 1.7}, Tile{64, 8, 0.21, 1.7}, Tile{128, 6, 0.28, 4}};
constexpr std::array kPackedTiles = {Tile{32, 8, 0.52, 2}, Tile{64, 8, 0.58, 2}, Tile{128, 5, 0.63, 2},
                                     Tile{192, 4, 0.73, 5}, Tile{256, 4, 0.83, 5}};

// A cluster cannot span two groups of multiprocessors, so the larger ones leave some idle.
struct Split {
  int64_t blocks, clusters;
  double fixed;
};
constexpr std::array kSplits = {Split{1, 132, 0}, Split{2, 66, 1.4}, Split{3, 39, 1.8}, Split{4, 30, 1.8},
                                Split{6, 17, 2}};

// The most rows of a call in its class.
int64_t classify(const Expr& rows, codegen::SizeClass& sizes) {
  if (rows.is_constant()) return rows.value();
  int64_t most = 32;
  while (most < kMostRowsOfClass && !sizes.at_most(rows, most)) most *= 2;
  return most;
}

WarpgroupTiling describe(const Tile& tile, const Packing& packing) {
  int64_t weight_tile = kWarpgroupColumns * kRowBytes;
  int64_t weights = tile.stages * weight_tile;
  if (packing) weights = 3 * weight_tile + (tile.stages - 1) * weight_tile / 16 * packing.format->bits;
  int64_t sums = tile.rows * (kWarpgroupColumns + 4) * int64_t{sizeof(float)};
  return {.rows = tile.rows,
          .stages = tile.stages,
          .shared_bytes = std::max(tile.stages * tile.rows * kRowBytes + weights, sums)};
}

}  // namespace

WarpgroupTiling choose_tiling(const Expr& rows, int64_t column_tiles, int64_t depth, const Packing& packing,
                              codegen::SizeClass& sizes) {
  int64_t most_rows = classify(rows, sizes);
  int64_t steps = depth / kWarpgroupDepth;
  WarpgroupTiling best{};
  double least_time = 0;
  for (const Tile& tile : packing ? std::span<const Tile>(kPackedTiles) : std::span<const Tile>(kPlainTiles)) {
    for (const Split& split : kSplits) {
      if (split.blocks > steps) break;
      int64_t waves = divide_up(divide_up(most_rows, tile.rows) * column_tiles, split.clusters);
      double block_time = static_cast<double>(divide_up(steps, split.blocks)) * tile.step + tile.fixed + split.fixed;
      double time = static_cast<double>(waves) * block_time;
      if (best.rows != 0 && time >= least_time) continue;
      best = describe(tile, packing);
      best.splits = split.blocks;
      least_time = time;
    }
  }
  return best;
}

}  // namespace fulmen::kernels
