#pragma once

#include "fusion/kernel.h"
#include "runtime/kernel.h"

namespace fulmen::kernels {

// Generates, compiles and runs a program, for values of its parameters that leave it something to compute.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual void launch(void* const* buffers, std::span<const int64_t> parameters, const LaunchContext& context) = 0;

  // Compiles what such a launch needs, and gives its source.
  virtual const std::string& prepare(std::span<const int64_t> parameters) = 0;
};

std::shared_ptr<Backend> make_cpu_backend(const fusion::Fusion& fusion);
std::shared_ptr<Backend> make_cuda_backend(const fusion::Fusion& fusion);

// What a CPU kernel reads in place of a tensor without elements, or of a vector outside its mask.
void* cpu_zeros();

}  // namespace fulmen::kernels
