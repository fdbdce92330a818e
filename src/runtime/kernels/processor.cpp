#include "runtime/kernels/processor.h"

#include <sched.h>

#include <algorithm>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace fulmen::kernels {

Cpu this_processor() {
  Cpu cpu{.cores = static_cast<int>(usable_cores())};
#if defined(__x86_64__)
  constexpr unsigned kZen5Family = 0x1A;
  cpu.vector_bits = __builtin_cpu_supports("avx512f") ? 512 : __builtin_cpu_supports("avx2") ? 256 : 128;
  unsigned version = 0;
  unsigned unused = 0;
  // No flag tells these two things. MKL keeps its best kernels for Intel's processors, and before Zen 5 AMD's take two
  // steps for a vector of 512 bits.
  if (__builtin_cpu_is("amd") && __get_cpuid(1, &version, &unused, &unused, &unused) != 0) {
    cpu.has_tuned_blas = false;
    if ((version >> 8 & 0xF) + (version >> 20 & 0xFF) < kZen5Family) cpu.vector_bits = std::min(cpu.vector_bits, 256);
  }
#endif
  return cpu;
}

size_t usable_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof(cores), &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

}  // namespace fulmen::kernels
