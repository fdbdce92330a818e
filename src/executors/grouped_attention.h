#pragma once

#include "executors/executor.h"

namespace fulmen {

// Where a trace copies its keys and values for each head of a group, this first offers the executor attention with
// `enable_gqa` on the originals.
Executor preferring_grouped_attention(Executor executor, const Trace& trace);

}  // namespace fulmen
