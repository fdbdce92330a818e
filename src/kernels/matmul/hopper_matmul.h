#pragma once

#include "fusion/fuse.h"
#include "kernels/launch.h"
#include "kernels/matmul/matmul_tiling.h"

namespace fulmen::fusion {

// Makes kMatmul kernels of the half-precision products that Hopper finishes sooner that way than with the library, each
// with the pointwise kernel that follows it.
//
// Their windows start as those of a kProducts program with one product. Any others are arguments that the epilogue
// reads element for element, which the schedule loads ahead.
void fuse_matmuls(Launches& launches, const Graph& graph, const Trace& trace,
                  const std::function<bool(Device)>& enabled, Machine machine);

// Those of a kMatmul program, if it had `m` rows.
MatmulSizes matmul_sizes(const Program& program, int64_t m);

inline bool is_k_major(const Window& operand) { return operand.strides[1] == 1; }

// The distance between the operand's runs of contiguous elements.
inline const Expr& line_stride(const Window& operand) { return operand.strides[is_k_major(operand) ? 0 : 1]; }

}  // namespace fulmen::fusion
