#pragma once

#include <filesystem>
#include <functional>
#include <string>

namespace fulmen::kernels {

// The folder of compiled kernels, made if need be. Empty if there is none that only this user can write to.
std::filesystem::path cache_folder();

// What `build` gave for this key, now or in an earlier process. The key holds all that decides the result.
// An entry that is damaged is built again, and one that cannot be saved is still returned.
std::string cached(const std::string& key, const std::function<std::string()>& build);

}  // namespace fulmen::kernels
