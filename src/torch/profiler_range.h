#pragma once

#include "ir/op.h"
#include "torch/api.h"

namespace fulmen::torch {

// Whether `torch.profiler` or `emit_nvtx` is recording.
bool is_profiling();

// A context manager that shows a kernel there, under the names of the program's operations that it computes.
// A product that goes straight to cuBLASLt is shown under its op's name.
nb::object profiler_range(const Op& launched);

}  // namespace fulmen::torch
