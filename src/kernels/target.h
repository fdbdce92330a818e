#pragma once

#include <cstdint>
#include <string>

// What the machine can do. Times are in microseconds, and rates are per microsecond.
namespace fulmen::kernels {

struct Gpu {
  int architecture = 0;  // 90 for sm_90. Templates ask for the capabilities below instead.
  int multiprocessors = 1;
  int64_t shared_bytes = 0;  // The most that one block can have.
  double bandwidth = 1;      // Bytes.
  double flops = 1;          // Of half types, on tensor cores.

  bool has_mma = false;  // `mma.sync` for both half types, and `cp.async`.
  bool has_wgmma = false;
  bool has_tma = false;
  bool has_clusters = false;
  bool has_dependent_launch = false;  // A kernel can start while the one before it runs.
  bool has_vector_atomics = false;
  bool has_cublaslt = false;  // The runtime calls it without PyTorch.
};

struct Cpu {
  int cores = 1;
  int vector_bits = 128;       // The widest that one step computes.
  bool has_tuned_blas = true;  // Whether PyTorch's BLAS runs its best kernels on this processor.
  double bandwidth = 2e4;      // Bytes.

  // Of float32: two fused multiply-adds a cycle, at 3 GHz.
  double flops() const { return cores * (vector_bits / 32.0) * 12e3; }
};

struct Target {
  Gpu gpu;
  Cpu cpu;
};

// A typical GPU of this architecture, for compiling without one.
Gpu typical_gpu(int architecture);

// The same for a name such as "sm_90". Throws std::invalid_argument, about `subject`, for any other text.
Gpu named_gpu(std::string_view name, std::string_view subject);

// GPUs that print alike get the same kernels.
std::string print(const Gpu& gpu);

}  // namespace fulmen::kernels
