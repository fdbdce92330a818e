#include "runtime/kernels/files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdlib>

#include "base/text.h"

namespace fulmen::kernels {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kTemporaryName = "fulmen-tmp-XXXXXX";

}  // namespace

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

std::optional<std::string> Descriptor::read_all() const {
  std::string bytes;
  std::array<char, 1 << 14> part{};
  while (ssize_t count = read(number_, part.data(), part.size())) {
    if (count < 0 && errno != EINTR) return std::nullopt;
    if (count > 0) bytes.append(part.data(), count);
  }
  return bytes;
}

bool Descriptor::write_all(std::string_view bytes) const {
  while (!bytes.empty()) {
    ssize_t count = write(number_, bytes.data(), bytes.size());
    if (count < 0 && errno != EINTR) return false;
    if (count > 0) bytes.remove_prefix(count);
  }
  return number_ >= 0;
}

std::optional<std::string> read_file(const fs::path& path) {
  return Descriptor(open(path.c_str(), O_RDONLY | O_CLOEXEC)).read_all();
}

bool write_file(const fs::path& path, std::string_view bytes) {
  return Descriptor(open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, S_IRUSR | S_IWUSR)).write_all(bytes);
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
  std::string name = (parent / kTemporaryName).string();
  if (!parent.empty() && mkdtemp(name.data()) != nullptr) path_ = name;
}

bool TemporaryFolder::is_name(std::string_view name) {
  return name.size() == kTemporaryName.size() && name.starts_with(kTemporaryName.substr(0, kTemporaryName.find('X')));
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  if (!path_.empty()) fs::remove_all(path_, ignored);
}

}  // namespace fulmen::kernels
