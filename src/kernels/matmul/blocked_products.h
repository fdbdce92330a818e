#pragma once

#include "kernels/launch.h"

namespace fulmen::fusion {

// The windows of a kBlockedProduct program. Only the bias may be absent.
enum BlockedWindow : uint8_t { kLeftFactor, kRightFactor, kBlockedBias, kBlockedResult };

// A task is a part of the result with up to these sizes.
inline constexpr int64_t kBlockRows = 192;
inline constexpr int64_t kTaskColumns = 32;

inline Expr blocked_tasks(const Expr& rows, const Expr& columns) {
  return divide_up(rows, kBlockRows) * divide_up(columns, kTaskColumns);
}

// Makes a CPU kernel of each float32 product that is not tiny and has tasks for this many threads.
void fuse_blocked_products(Launches& launches, const Graph& graph, const std::function<bool(Device)>& enabled,
                           int threads);

}  // namespace fulmen::fusion
