#pragma once

#include <stdexcept>

namespace fulmen::kernels {

// The machine cannot build or load a kernel: a compiler is missing or was killed, or a disk is full. It is no bug.
struct SystemFault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

}  // namespace fulmen::kernels
