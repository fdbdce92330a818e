#pragma once

#include "executors/executor.h"

namespace fulmen {

// Offers the executor attention only where PyTorch chose cuDNN, under the settings of that moment. Where a trace copies
// its keys and values for each head of a group, it first offers attention with `enable_gqa` on the originals.
Executor preferring_grouped_attention(Executor executor, const Trace& trace);

// Attention's result is laid out as its queries are. Where the program then swaps heads and positions, and a kernel
// computes the queries, this has the kernel store them in that order, so that the result needs no copy.
Executor preferring_swapped_queries(Executor executor, const Trace& trace, std::function<bool(Device)> is_fused);

}  // namespace fulmen
