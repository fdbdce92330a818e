#pragma once

#include "ir/trace.h"

namespace fulmen {

// Runs convolutions with their channels last, which is how tensor cores and depthwise kernels want them, and keeps that
// layout through the ops between them. On a GPU it also takes the bias out of a convolution, for the kernel that
// follows to add.
//
// `trace` has no mutation. Its outputs, and the operands of PyTorch's other ops, keep eager's strides. `watched` are
// the values whose gradient the program can see.
Trace move_channels_last(const Trace& trace, const ValueSet& watched, const std::function<bool(Device)>& enabled);

// Whether the pass could change anything.
bool has_convolution(const Trace& trace);

}  // namespace fulmen
