#pragma once

#include "kernels/matmul/operands.h"

// How the warpgroup matmul divides its work, and how long it takes. `cuda_warpgroup.inc` explains the terms.
namespace fulmen::kernels {

inline constexpr int64_t kWarpgroupTileN = 128;
inline constexpr int64_t kWarpgroupTileK = 64;

struct WarpgroupTiling {
  int64_t m, split_k, stages, shared_bytes;
  double time;

  std::string name() const;
};

// For this many tiles along N. The fastest comes first.
std::vector<WarpgroupTiling> warpgroup_tilings(int64_t m, int64_t n_tiles, int64_t k, const Packing& packing,
                                               const Gpu& gpu);

// Of a lone matmul in the best of them.
double warpgroup_time(const MatmulSizes& sizes, const Packing& packing, const Gpu& gpu);

// Whether that has been measured around these sizes, for a weight that is not packed.
bool has_warpgroup_estimate(const MatmulSizes& sizes);

}  // namespace fulmen::kernels
