#include "kernels/flash_attention/portable.h"

#include <algorithm>

namespace fulmen::kernels::flash {

constexpr int64_t kRegisters = 1 << 16;

PortableLayout::PortableLayout(const TileGrid& grid, int64_t features, int64_t value_features, bool has_one_step,
                               const Gpu& gpu)
    : width(divide_up(features, 16 * grid.parts) * 16 * grid.parts),
      value_width(divide_up(value_features, 16 * grid.parts) * 16 * grid.parts) {
  auto lines = [](int64_t elements) { return kStepSide * (2 * elements + 16); };
  int64_t both = lines(width) + lines(value_width);
  int64_t own = grid.is_by_keys ? both + lines(kStepSide) : lines(width);
  int64_t stage = both + (grid.is_by_keys ? 2 * kStepSide * int64_t{sizeof(float)} : 0);
  // A second block on the multiprocessor hides a copy as well as a second stage does.
  if (has_one_step || 2 * (own + 2 * stage) > gpu.shared_bytes) stages = 1;
  if (!has_one_step && 2 * (own + stage) > gpu.shared_bytes && own + 2 * stage <= gpu.shared_bytes) stages = 2;
  shared_bytes = own + stages * stage;
  // A thread holds its sums, the scores of a step, and about as much again.
  int64_t registers = grid.is_by_keys ? (width + value_width) / grid.parts / 2 + 128 : value_width / 2 + 88;
  resident_blocks = std::max<int64_t>(2, kRegisters / kPortableThreads / registers);
}

}  // namespace fulmen::kernels::flash
