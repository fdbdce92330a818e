#pragma once

#include <string>
#include <vector>

namespace fulmen::kernels {

bool has_nvrtc();

// Such as 1208 for 12.8. Throws SystemFault if there is no NVRTC.
std::pair<int, std::string> nvrtc_version_and_path();

// Why NVRTC cannot compile for all of these, such as 90 for sm_90. Empty if it can.
std::string nvrtc_problem(const std::vector<int>& architectures);

// Machine code for `arch`, from NVRTC or the disk cache. Throws SystemFault if there is no NVRTC.
std::string compile_cubin(const std::string& source, const std::string& arch);

}  // namespace fulmen::kernels
