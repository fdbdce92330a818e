#pragma once

#include <functional>

#include "runtime/kernels/cublaslt.h"

namespace fulmen::kernels {

// Runs a product with the fastest algorithm known. False if the library has none for it.
//
// While `may_try` holds, a problem's launches take turns among the algorithms that give the same bits, and are timed
// where they run: no product is repeated, and nothing waits for the GPU. The winner goes into the disk cache.
// May be called from any thread, and holds no lock while it asks for a workspace.
bool launch_matmul(const MatmulProblem& problem, const MatmulBuffers& buffers, void* stream, bool may_try,
                   const std::function<void*(size_t bytes)>& allocate_workspace);

}  // namespace fulmen::kernels
