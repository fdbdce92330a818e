#include "runtime/kernels/processor.h"

#include <sched.h>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace fulmen::kernels {

Processor this_processor() {
  Processor processor;
#if defined(__x86_64__)
  processor.has_avx2 = __builtin_cpu_supports("avx2");
  processor.has_avx512 = __builtin_cpu_supports("avx512f");
  unsigned version = 0;
  unsigned unused = 0;
  if (__builtin_cpu_is("amd") && __get_cpuid(1, &version, &unused, &unused, &unused) != 0)
    processor.amd_family = static_cast<int>((version >> 8 & 0xF) + (version >> 20 & 0xFF));
#endif
  return processor;
}

size_t usable_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof(cores), &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

}  // namespace fulmen::kernels
