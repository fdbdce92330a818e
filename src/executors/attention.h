#pragma once

#include "executors/executor.h"

namespace fulmen {

// Decides who runs each attention op, forward and backward together. One that a library runs gives way to its calls.
// `active` has the values that require a gradient.
Trace select_attention(const Trace& trace, const ValueSet& active, const Executors& executors);

}  // namespace fulmen
