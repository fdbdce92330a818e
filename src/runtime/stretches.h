#pragma once

#include "runtime/plan.h"

// Where a backward pass can pause to hand over the gradients that it has finished.
namespace fulmen {

// The inputs that require a gradient, in groups, from those whose gradients are finished first.
using Stretches = std::vector<std::vector<size_t>>;
Stretches divide_into_stretches(const Trace& forward, const std::vector<size_t>& differentiable_inputs);

struct Milestones {
  struct Gradient {
    int output = -1;  // Its register, or -1 if it is zero.
    // After this many steps, the pass touches neither it nor its input again: a hook may overwrite both.
    size_t end = 0;
    std::optional<size_t> product;  // The step of the `mm` that gives it and nothing else.
    bool is_transposed = false;     // From that product.
  };
  struct Span {
    size_t begin = 0, end = 0;
  };
  std::vector<Gradient> gradients;  // For each input of forward.
  std::vector<Span> reads;          // For each input of backward, the steps from its first use to its last.
};

// `forward` returns `output_count` outputs and then the saved values, with which the inputs of `backward` begin.
// `targets` has the input of `forward` that each output of `backward` is the gradient of.
Milestones find_milestones(const Trace& forward, size_t output_count, const Plan& backward,
                           const std::vector<size_t>& targets);

}  // namespace fulmen
