#pragma once

#include "kernels/flash_attention/stages.h"

// The sizes of the kernels in `cuda_portable.inc`.
namespace fulmen::kernels::flash {

inline constexpr std::string_view kPortable = "mma";
inline constexpr int64_t kStepSide = 64;
inline constexpr int64_t kPortableThreads = 128;

struct PortableLayout {
  int64_t width, value_width;
  int64_t stages = 2;
  int64_t resident_blocks = 1;  // That the registers are to leave room for.
  int64_t shared_bytes = 0;     // May be more than the GPU has.

  // `has_one_step` if no block takes more.
  PortableLayout(const TileGrid& grid, int64_t features, int64_t value_features, bool has_one_step, const Gpu& gpu);
};

}  // namespace fulmen::kernels::flash
