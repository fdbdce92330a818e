#pragma once

#include <typeindex>

#include "codegen/cpu/emit.h"
#include "codegen/cuda/emit.h"
#include "fusion/look_alikes.h"
#include "kernels/launch.h"
#include "kernels/target.h"

namespace fulmen::fusion {

// The attachment of a fusion.
struct Fusion : Attachment {
  loops::Program program;
  std::shared_ptr<kernels::Instance> instance;  // Null unless a template writes it.
  kernels::Gpu gpu;                             // That it was chosen for.
  std::vector<Expr> parameter_values;           // In the trace's symbols.
  std::vector<std::string> refusals;            // Why it was not merged with its neighbours.
  std::vector<int> destinations;                // For each result, the argument that it is written into, or kNone.
  bool is_final = false;                        // Only kernels that cannot fail, and writes, come after it.
};

const Fusion& fusion_of(const Op& op);

// The op for a kernel.
OpRef make_fusion(kernels::Launch launch, const LiftedNumbers& lifted, int number, const kernels::Gpu& gpu);

// Fusions that print alike have the same code.
std::string print(const Fusion& fusion);

// That of its instance, if all of that type have the same source.
std::optional<std::type_index> type_with_one_source(const Fusion& fusion);

// The variant for these values of the program's parameters.
codegen::CpuSource emit_cpu(const Fusion& fusion, std::span<const int64_t> parameters);
codegen::CudaSource emit_cuda(const Fusion& fusion, std::span<const int64_t> parameters, bool has_aligned_arguments);

}  // namespace fulmen::fusion
