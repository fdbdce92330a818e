#pragma once

#include "codegen/cpu/emit.h"

namespace fulmen::codegen {

// The kernel of a program that unpacks a weight, or multiplies by one.
CpuSource emit_packed_for_cpu(const fusion::Program& program, std::span<const int64_t> parameters);

}  // namespace fulmen::codegen
