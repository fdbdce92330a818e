#pragma once

#include <cmath>

#include "ir/trace.h"

namespace fulmen {

// Attached to an attention op: the kernel that PyTorch chose for it, under the settings of that moment.
struct PytorchAttention : Attachment {
  enum Kernel : uint8_t { kFlash, kEfficient, kCudnn, kCpu, kNone };  // With none, it stores the scores.
  Kernel kernel = kFlash;
  bool has_half_scores = false;  // Otherwise those that it stores are float32.
  bool repeats_keys = false;     // It is given a copy of the keys and values for each head of a group.

  // The highest score that acts as -inf. These kernels multiply by log2(e), which overflows for the lowest numbers.
  double hiding_score() const { return kernel == kCudnn || kernel == kEfficient ? -2.3587e38 : -HUGE_VAL; }
};

// Whether the trace calls one of PyTorch's fused attention kernels.
bool has_attention(const Trace& trace);

// Makes an `ops::kAttention` of each such call, with the call as its body. Attention that PyTorch computes from
// products and a softmax stays as it is. The op reads keys and values that the program repeats from their originals.
// `active` has the values that require a gradient, and `watched` those whose own gradient can be asked for.
// `has_padding` is as in `ops::Attention`.
Trace canonicalize_attention(const Trace& trace, const ValueSet& active, const ValueSet& watched, bool has_padding);

}  // namespace fulmen
