#pragma once

#include <cstdint>
#include <string_view>

namespace fulmen::kernels {

// cuDNN, called on the op's own operands. The executor "cudnn" makes that call.
inline constexpr std::string_view kCudnnAttention = "cudnn_attention";

// PyTorch's CPU kernel skips hidden keys only in blocks of this many.
inline constexpr int64_t kCpuLibraryBlock = 512;

}  // namespace fulmen::kernels
