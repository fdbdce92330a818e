#pragma once

#include <functional>

namespace fulmen::kernels {

// Runs `job` on 0, 1, ..., count - 1. If any throws, so does this, once those under way have ended.
void run_in_parallel(size_t count, const std::function<void(size_t)>& job);

}  // namespace fulmen::kernels
