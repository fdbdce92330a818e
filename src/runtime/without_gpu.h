#pragma once

#include "ir/trace.h"

namespace fulmen {

// Fuses a CPU trace as if it were on a GPU and compiles it for `arch`, such as "sm_90". Needs NVRTC but no GPU.
// Returns the source of each fusion, under two comments that say how it is launched.
// `with_gradients` adds the backward pass from its first output to all of its floating inputs.
std::vector<std::string> compile_trace_for_cuda(const Trace& cpu_trace, const std::string& arch,
                                                bool with_gradients = false);

}  // namespace fulmen
