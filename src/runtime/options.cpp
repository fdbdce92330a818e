#include "runtime/options.h"

#include <algorithm>

#include "base/text.h"
#include "runtime/kernel.h"
#include "runtime/kernels/cublaslt.h"
#include "runtime/kernels/cuda_driver.h"
#include "runtime/kernels/disk_cache.h"
#include "runtime/kernels/files.h"
#include "runtime/kernels/processor.h"

namespace fulmen {
namespace {

constexpr int kZen5Family = 0x1A;
constexpr int kMeasuredArchitecture = 90;

constexpr const char* kCpuAttention = "FULMEN_CPU_ATTENTION";
constexpr const char* kCpuProducts = "FULMEN_CPU_PRODUCTS";
constexpr const char* kGpuMatmul = "FULMEN_GPU_MATMUL";
constexpr const char* kGpuProducts = "FULMEN_GPU_PRODUCTS";

// None if the variable is not set.
std::optional<bool> chooses_fulmen(const char* variable) {
  std::string chosen = kernels::environment(variable);
  if (chosen.empty()) return std::nullopt;
  if (chosen == "fulmen" || chosen == "torch") return chosen == "fulmen";
  throw std::invalid_argument(cat(variable, " must be 'fulmen' or 'torch', not ", python_string(chosen)));
}

}  // namespace

// MKL keeps its best kernels for Intel's processors.
int cpu_product_threads() {
  if (std::optional<bool> is_ours = chooses_fulmen(kCpuProducts)) return *is_ours ? 1 : 0;
  kernels::Processor processor = kernels::this_processor();
  return processor.amd_family != 0 && processor.has_avx2 ? static_cast<int>(kernels::usable_cores()) : 0;
}

bool takes_cpu_attention() { return chooses_fulmen(kCpuAttention).value_or(kernels::this_processor().has_avx2); }

// On AMD's processors MKL is as fast as vectors of 256 bits, and before Zen 5 wider ones take two steps.
bool has_faster_cpu_tiles() {
  kernels::Processor processor = kernels::this_processor();
  return chooses_fulmen(kCpuProducts).value_or(processor.amd_family >= kZen5Family && processor.has_avx512);
}

bool calls_cublaslt() {
  return chooses_fulmen(kGpuProducts).value_or(common_gpu_architecture() == kMeasuredArchitecture) &&
         kernels::has_cublaslt();
}

fusion::MatmulTarget matmul_target(int multiprocessors) {
  std::optional<bool> is_ours = chooses_fulmen(kGpuMatmul);
  return {is_ours.value_or(true) ? multiprocessors : 0, is_ours.value_or(false)};
}

int tma_multiprocessors() {
  const kernels::CudaDriver* driver = kernels::cuda_driver();
  int devices = 0;
  if (driver != nullptr && driver->encode_tensor_map != nullptr) driver->device_count(&devices);
  int fewest = 0;
  for (int index = 0; index < devices; ++index) {
    int count = driver->multiprocessors(index);
    fewest = index == 0 ? count : std::min(fewest, count);
  }
  return fewest;
}

void check_settings() {
  kernels::cache_limit();
  for (const char* variable : {kCpuAttention, kCpuProducts, kGpuMatmul, kGpuProducts}) chooses_fulmen(variable);
}

}  // namespace fulmen
