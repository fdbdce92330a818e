#pragma once

#include <optional>

#include "runtime/plan.h"

// What can be told from a plan about replaying it as a CUDA graph.
namespace fulmen {

// The GPU that all of its work is on, unless some step may wait for the GPU, run on the host, or have effects that a
// replay would miss. Draws need not be capturable, since they can be made between graphs.
std::optional<Device> capturable_device(const Plan& plan);

// Whether a step takes numbers from one of PyTorch's generators.
inline bool is_draw(const Plan::Step& step) { return step.op->has(kRandom); }

// Whether every draw can be in the graph.
bool can_capture_draws(const Plan& plan);

// For each input, whether no step reads it. It may then be missing, or on any device. Attention without dropout does
// not read the seed that it is given.
std::vector<bool> unread_inputs(const Plan& plan);

// Whether an op of a fused trace only computes results, whatever its operands hold: it has no effect and no assertion.
bool accepts_any_values(const Op& op);

// Whether the launches that a graph saves are likely to cost more than copying its results out. The last `lent` of
// those need no copy.
bool is_bound_by_launches(const Plan& plan, const Numbers& numbers, bool draws_between_graphs, size_t lent);

// The memory that the plan allocates for its last `count` outputs.
double output_bytes(const Plan& plan, const Numbers& numbers, size_t count);

// Whether each step had better run after the plan's graph: it can then write its results where they are to stay, and
// they need no copy. These are kernels that make large outputs from no more memory, and the views of those outputs.
// The last `lent` outputs stay in the graph's memory.
std::vector<bool> steps_after_graph(const Plan& plan, const Numbers& numbers, size_t lent);

// The steps in an order in which they can run, with independent matrix products gathered to run side by side.
struct Batch {
  std::vector<size_t> steps;
  size_t first_parallel = 0, parallel_count = 0;  // A range of `steps`.
};
inline constexpr size_t kLaneCount = 3;
std::vector<Batch> batch_steps(const Plan& plan);

}  // namespace fulmen
