#pragma once

#include <optional>

#include "ir/trace.h"

// How much memory traces hold and kernels move.
namespace fulmen {

struct MemoryEstimate {
  int64_t peak = 0;
  std::vector<std::pair<std::string, int64_t>> changes;  // In bytes, each with the statement that makes it.
};

// For traces that run one after another, with the sizes that were traced. Inputs stay alive, and every other tensor
// is freed after its last use. A library's own temporaries are not counted.
MemoryEstimate estimate_memory(const std::vector<const Trace*>& segments);

// The most elements that a fusion reads or writes in each of its arguments and results, where its loops bound that.
std::vector<std::optional<int64_t>> accessed_elements(const Op& fusion, std::span<const int64_t> numbers);

}  // namespace fulmen
