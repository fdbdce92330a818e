#pragma once

#include <string>

namespace fulmen::kernels {

bool has_nvrtc();

// Whether NVRTC can compile for the architecture, such as 90 for sm_90.
bool nvrtc_supports(int architecture);

// Machine code for `arch`, from NVRTC or the disk cache. Throws std::runtime_error if there is no NVRTC or it fails.
std::string compile_cubin(const std::string& source, const std::string& arch);

}  // namespace fulmen::kernels
