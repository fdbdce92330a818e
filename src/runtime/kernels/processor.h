#pragma once

#include <cstddef>

namespace fulmen::kernels {

struct Processor {
  bool has_avx2 = false;
  bool has_avx512 = false;
  int amd_family = 0;  // 0 for other makers.
};

Processor this_processor();

size_t usable_cores();

}  // namespace fulmen::kernels
