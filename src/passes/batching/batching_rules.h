#pragma once

#include "passes/batching/vmap.h"

namespace fulmen {

// Appends the op for a whole batch, if it is a primitive or a known op with a rule for these operands.
std::optional<Values> apply_batching_rule(Builder& b, const MappedOp& mapped);

}  // namespace fulmen
