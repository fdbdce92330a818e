#pragma once

#include <string>
#include <vector>

namespace fulmen::kernels {

// Builds C++ source with the system's compiler, or finds it in the disk cache, and gives the address of its
// function `name`, which stays loaded. Throws SystemFault if the machine is to blame for a failure.
void* load_cpu_function(const std::string& source, const std::string& name);

// The command: $CXX, or else a compiler on the PATH. Throws SystemFault if there is none.
std::vector<std::string> cpu_compiler();

// Why it does not build something that loads. Empty if it does.
std::string cpu_compiler_problem();

}  // namespace fulmen::kernels
