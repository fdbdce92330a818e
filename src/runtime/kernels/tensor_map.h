#pragma once

#include <array>

#include "codegen/cuda/emit.h"
#include "runtime/kernels/cuda_driver.h"

namespace fulmen::kernels {

// The driver's description of a tensor for TMA.
struct alignas(64) EncodedMap {
  std::array<uint64_t, 16> words;
};

EncodedMap encode(const CudaDriver& driver, const codegen::TensorMap& map, uint64_t buffer,
                  std::span<const int64_t> parameters);

}  // namespace fulmen::kernels
