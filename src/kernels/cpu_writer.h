#pragma once

#include "codegen/cpu/emit.h"

namespace fulmen::codegen {

// The kernel of a program that unpacks a weight, or makes a product.
CpuSource emit_compound_for_cpu(const fusion::Program& program, std::span<const int64_t> parameters);

}  // namespace fulmen::codegen
