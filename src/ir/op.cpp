#include "ir/op.h"

#include <algorithm>

namespace fulmen {

Values Op::results_by_position() const {
  if (result_positions.empty()) return results;
  Values placed(result_positions.back() + 1);
  for (size_t i = 0; i < results.size(); ++i) placed[result_positions[i]] = results[i];
  return placed;
}

bool Op::is_effectful() const {
  return has(kRandom | kWrites | kExternal) ||
         std::any_of(body.begin(), body.end(), [](const OpRef& op) { return op->is_effectful(); });
}

}  // namespace fulmen
