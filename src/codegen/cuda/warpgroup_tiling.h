#pragma once

#include "base/number_format.h"
#include "codegen/size_class.h"

namespace fulmen::codegen {

inline constexpr int64_t kWarpgroupColumns = 128;

// How a product is divided among blocks. `preludes/cuda_warpgroup_products.inc` explains the terms.
struct WarpgroupTiling {
  int64_t rows, stages, shared_bytes;
  int64_t splits = 1;

  // One instruction for 256 rows would name more registers than a block of this size starts with.
  int64_t instruction_rows() const { return rows == 256 ? 128 : rows; }
};

WarpgroupTiling choose_tiling(const Expr& rows, int64_t column_tiles, int64_t depth, const Packing& packing,
                              SizeClass& sizes);

}  // namespace fulmen::codegen
