#pragma once

#include "ir/builder.h"

namespace fulmen::ops {

// How PyTorch's CUDA kernel deals out random numbers: its threads take turns, each with a run of elements.
struct DrawingOrder {
  int64_t threads;
  int64_t run;
};

// (seed, counter, stream, word): elementwise, int64. One of the four 32-bit words of Philox4x32-10.
extern const OpInfo kPhilox;

// Whether the op is a dropout that is large enough to gain from drawing its numbers inside a generated kernel.
bool is_large_dropout(const Op& op);

// The results of such an op, from the very numbers that PyTorch would draw.
Values dropout_by_philox(Builder& b, const Op& dropout, DrawingOrder order);

}  // namespace fulmen::ops
