#include "kernels/target.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <stdexcept>

#include "base/text.h"

namespace fulmen::kernels {
namespace {

// A V100, a T4, an A100, an A10, an L40S, an H100, a B200 and an RTX 5090.
constexpr std::array kCards = {Gpu{70, 80, 96 << 10, 0.9e6, 125e6},   Gpu{75, 40, 64 << 10, 0.32e6, 65e6},
                               Gpu{80, 108, 163 << 10, 2.0e6, 312e6}, Gpu{86, 72, 99 << 10, 0.6e6, 125e6},
                               Gpu{89, 142, 99 << 10, 0.86e6, 362e6}, Gpu{90, 132, 227 << 10, 3.35e6, 989e6},
                               Gpu{100, 148, 227 << 10, 8e6, 2250e6}, Gpu{120, 170, 99 << 10, 1.8e6, 209e6}};

}  // namespace

Gpu typical_gpu(int architecture) {
  Gpu gpu =
      *std::prev(std::ranges::upper_bound(kCards.begin() + 1, kCards.end(), architecture, {}, &Gpu::architecture));
  gpu.architecture = architecture;
  gpu.has_mma = architecture >= 80;
  gpu.has_wgmma = architecture == 90;
  gpu.has_tma = gpu.has_clusters = gpu.has_dependent_launch = gpu.has_vector_atomics = architecture >= 90;
  return gpu;
}

Gpu named_gpu(std::string_view name, std::string_view subject) {
  int architecture = 0;
  if (name.starts_with("sm_")) std::from_chars(name.data() + 3, name.data() + name.size(), architecture);
  if (architecture <= 0 || name != cat("sm_", architecture))
    throw std::invalid_argument(cat(subject, " must be an architecture such as 'sm_80', not ", python_string(name)));
  return typical_gpu(architecture);
}

std::string print(const Gpu& gpu) {
  return cat("sm_", gpu.architecture, ", ", gpu.multiprocessors, " multiprocessors, ", gpu.shared_bytes,
             " shared bytes", gpu.has_mma ? ", mma" : "", gpu.has_wgmma ? ", wgmma" : "", gpu.has_tma ? ", TMA" : "",
             gpu.has_clusters ? ", clusters" : "", gpu.has_dependent_launch ? ", dependent launch" : "");
}

}  // namespace fulmen::kernels
