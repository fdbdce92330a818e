#pragma once

#include "kernels/launch.h"

// Weights that are stored as codes, and read through `ops::kUnpack`.
namespace fulmen::fusion {

// The windows of a kUnpack program.
enum : uint8_t { kCodesWindow, kScalesWindow, kFactorWindow, kUnpackedWindow };

// Turns each product with an unpacked weight into a kPackedLinear, whose kernel decodes as it goes, if that is faster.
Trace multiply_packed_weights(const Trace& trace, const std::function<bool(Device)>& enabled, int architecture);

// Makes a kernel of each kUnpack, and of each kPackedLinear on the CPU.
void make_decoding_kernels(Launches& launches, const Graph& graph, const Values& outputs,
                           const std::function<bool(Device)>& enabled);

}  // namespace fulmen::fusion
