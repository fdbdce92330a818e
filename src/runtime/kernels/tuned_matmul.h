#pragma once

#include <functional>

#include "runtime/kernels/cublaslt.h"

namespace fulmen::kernels {

// Runs a product with the fastest algorithm known. False if the library has none for it.
//
// `may_try` is false in a trace's first run. After that, a problem's launches take turns among the algorithms that give
// the same bits, and nothing waits for their times. The first such launch may run the matmul many times over, so that
// later ones try only algorithms that are loaded and nearly the fastest. The winner goes into the disk cache.
// May be called from any thread, and holds no lock while it asks for a workspace.
bool launch_matmul(const MatmulProblem& problem, const MatmulBuffers& buffers, void* stream, bool may_try,
                   const std::function<void*(size_t bytes)>& allocate_workspace);

}  // namespace fulmen::kernels
