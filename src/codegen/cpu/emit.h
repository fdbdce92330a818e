#pragma once

#include "codegen/source.h"
#include "loops/program.h"

namespace fulmen::codegen {

// Defines `extern "C" int <name>(void* const* buffers, const long long* numbers, const void* zeros, void*
// scratch, long long begin, long long end)`, which runs that range of tasks. It gives 0, or one more than the position
// of a fault in `Program::faults`. `zeros` has room for a vector of any type.
struct CpuSource : Source {
  Expr work;                  // Scalar operations in all, roughly.
  int64_t scratch_bytes = 0;  // For each thread, aligned to 64.
};

// That function's declaration, and how it reads one of its numbers.
std::string cpu_kernel_head(std::string_view name);
std::string cpu_number(int position);

// The variant for these values of the program's parameters.
CpuSource emit_cpu(const loops::Program& program, std::span<const int64_t> parameters);

}  // namespace fulmen::codegen
