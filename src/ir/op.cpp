#include "ir/op.h"

#include <algorithm>

namespace fulmen {

bool Op::is_effectful() const {
  return has(kRandom | kWrites | kExternal) ||
         std::any_of(body.begin(), body.end(), [](const OpRef& op) { return op->is_effectful(); });
}

}  // namespace fulmen
