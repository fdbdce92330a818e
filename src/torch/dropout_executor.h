#pragma once

#include "executors/executor.h"

namespace fulmen::torch {

// Opens large dropouts up for the fuser, where it is known how this version of PyTorch draws their numbers.
Executor dropout_executor(std::function<bool(Device)> is_fused);

}  // namespace fulmen::torch
