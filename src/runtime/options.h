#pragma once

#include "fusion/fuse.h"

// Whether Fulmen or PyTorch runs products and attention on this machine.
namespace fulmen {

// `fusion::Machine::product_threads` for this processor, unless $FULMEN_CPU_PRODUCTS says otherwise.
int cpu_product_threads();

// Whether attention on the CPU may be fused: with AVX2, unless $FULMEN_CPU_ATTENTION says otherwise.
bool takes_cpu_attention();

// Whether attention's products are faster than the library's: from Zen 5 on, unless $FULMEN_CPU_PRODUCTS says
// otherwise.
bool has_faster_cpu_tiles();

// Whether large products go to cuBLASLt without PyTorch: on sm_90, unless $FULMEN_GPU_PRODUCTS says otherwise.
bool calls_cublaslt();

// Generated kernels take the large products at which they are faster, unless $FULMEN_GPU_MATMUL says otherwise.
fusion::MatmulTarget matmul_target(int multiprocessors);

// The fewest that a GPU here has, or 0 if the driver cannot describe matrices to them.
int tma_multiprocessors();

// Throws std::invalid_argument if an environment variable has a value that makes no sense. Touches no GPU.
void check_settings();

}  // namespace fulmen
