#pragma once

#include "ir/op.h"
#include "torch/runner/prepared_call.h"

// Meta kernels are sometimes wrong about strides. This keeps those that the real kernels gave, each for the very call
// that gave them: its operator, options, back-end settings, and the types that its operands really had.
namespace fulmen::torch {

// For each result, or empty if no such call has been noted. `numbers` are the values of the symbols in `args`.
std::vector<Shape> real_strides(const OpInfo& info, const Args& args, const Numbers& numbers);

// Whether it is news.
bool note_real_strides(const Op& op, const Numbers& numbers, const Tensors& operands, const Tensors& results);

}  // namespace fulmen::torch
