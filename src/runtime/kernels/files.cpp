#include "runtime/kernels/files.h"

#include <cstdlib>
#include <fstream>
#include <sstream>

#include "base/text.h"

namespace fulmen::kernels {

namespace fs = std::filesystem;

std::optional<std::string> read_file(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) return std::nullopt;
  std::ostringstream bytes;
  bytes << file.rdbuf();
  return std::move(bytes).str();
}

bool write_file(const fs::path& path, std::string_view bytes) {
  std::ofstream file(path, std::ios::binary);
  file.write(bytes.data(), static_cast<std::streamsize>(bytes.size()));
  file.close();
  return file.good();
}

std::string file_identity(const fs::path& path) {
  std::error_code ignored;
  return cat(fs::canonical(path, ignored).string(), " ", fs::file_size(path, ignored), " ",
             fs::last_write_time(path, ignored).time_since_epoch().count());
}

std::string environment(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  return value != nullptr ? value : "";
}

TemporaryFolder::TemporaryFolder(const fs::path& parent) {
  std::string name = (parent / "fulmen-XXXXXX").string();
  if (!parent.empty() && mkdtemp(name.data()) != nullptr) path_ = name;
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  if (!path_.empty()) fs::remove_all(path_, ignored);
}

}  // namespace fulmen::kernels
