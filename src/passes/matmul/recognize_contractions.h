#pragma once

#include "ir/trace.h"

namespace fulmen {

// Makes a matmul of each large sum of a broadcast product, such as `(a[:, :, None] * b[None]).sum(1)`. It multiplies in
// float32, as the sum would have.
Trace recognize_contractions(const Trace& flat, const std::function<bool(Device)>& enabled);

}  // namespace fulmen
