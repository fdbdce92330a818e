#pragma once

#include "base/number_format.h"
#include "codegen/size_class.h"

namespace fulmen::kernels {

inline constexpr int64_t kWarpgroupColumns = 128;

// How a product is divided among blocks. `cuda_warpgroup_products.inc` explains the terms.
struct WarpgroupTiling {
  int64_t rows, stages, shared_bytes;
  int64_t splits = 1;
};

WarpgroupTiling choose_tiling(const Expr& rows, int64_t column_tiles, int64_t depth, const Packing& packing,
                              codegen::SizeClass& sizes);

}  // namespace fulmen::kernels
