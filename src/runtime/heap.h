#pragma once

#include <span>

#include "ir/trace.h"

namespace fulmen {

// Readies malloc for making and freeing these tensors on every call. It does nothing unless one is large and on the
// CPU.
void prepare_heap(std::span<const Value> tensors);

}  // namespace fulmen
