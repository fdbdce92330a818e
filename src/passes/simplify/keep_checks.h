#pragma once

#include "ir/trace.h"

namespace fulmen {

// (tensors): does nothing, but has them computed.
extern const OpInfo kKeep;

// Keeps the ops of a functional trace that may raise on their operands' values, such as an index out of range, from
// being dropped where nothing uses their results. `checks_values` tells which of PyTorch's operators may.
Trace keep_checks(const Trace& trace, const std::function<bool(const OpInfo&)>& checks_values);

}  // namespace fulmen
