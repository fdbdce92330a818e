#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>

namespace fulmen::kernels {

struct CacheFolder {
  std::filesystem::path path;
  std::string problem;     // Why it is not used. Empty if it is.
  bool is_unsafe = false;  // The problem is that another user could put code there.
};

// The folder of compiled kernels, made if need be.
CacheFolder cache_folder();

// How many bytes the cache may hold. Throws std::invalid_argument if $FULMEN_CACHE_SIZE is not a size.
int64_t cache_limit();

// What `build` gave for this key, now or in an earlier process. The key holds all that decides the result.
// An entry that is damaged is built again, and one that cannot be saved is still returned.
std::string cached(const std::string& key, const std::function<std::string()>& build);

// What `cached` would give without building.
std::optional<std::string> find_cached(const std::string& key);

struct CacheUsage {
  int64_t entries = 0;
  int64_t bytes = 0;
};

// Removes the entries that were used longest ago until `bytes` or fewer are left, and says what is left.
// Files that the cache did not make are neither counted nor removed.
CacheUsage trim_cache(int64_t bytes);

}  // namespace fulmen::kernels
