#pragma once

#include "fusion/program.h"
#include "runtime/kernel.h"

// Each of these generates, compiles and loads a program that has something to compute.
namespace fulmen::kernels {

std::shared_ptr<const Kernel> make_cpu_kernel(const fusion::Program& program);
std::shared_ptr<const Kernel> make_cuda_kernel(const fusion::Program& program);

}  // namespace fulmen::kernels
