#pragma once

#include <string>

namespace fulmen::kernels {

// Builds C++ source with the system's compiler, or finds it in the disk cache, and gives the address of its
// function `name`, which stays loaded. Throws std::runtime_error if there is no compiler or it fails.
void* load_cpu_function(const std::string& source, const std::string& name);

// Whether $CXX, or else a compiler on the PATH, builds something that loads.
bool has_working_cpu_compiler();

}  // namespace fulmen::kernels
