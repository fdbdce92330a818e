#pragma once

#include "ir/trace.h"

// Choices about sharded and replicated weights that come before autodiff.
namespace fulmen {

// A weight that the program fetched twice is gathered once, and so has one gradient to reduce.
Trace merge_weight_gathers(const Trace& trace);

// Keeps the weight of the last product for backward. Whether a loss needs it there depends on the batch's size, which
// may differ between ranks.
Trace keep_last_weight(const Trace& trace);

}  // namespace fulmen
