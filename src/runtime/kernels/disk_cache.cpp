#include "runtime/kernels/disk_cache.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <map>
#include <vector>

#include "base/fork_safe_mutex.h"
#include "base/text.h"
#include "runtime/kernels/files.h"

namespace fulmen::kernels {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kHexadecimal = "0123456789abcdef";
constexpr size_t kDigestLength = 16;
constexpr int64_t kDefaultLimit = int64_t{512} << 20;
constexpr int64_t kLargestEntry = int64_t{256} << 20;

// No compilation takes this long, so a temporary folder of this age was left by a process that was killed.
constexpr time_t kAbandonedAfterSeconds = 3600;

// 64-bit FNV-1a, in hexadecimal.
std::string digest(std::string_view bytes) {
  uint64_t hash = 0xCBF29CE484222325;
  for (char byte : bytes) hash = (hash ^ static_cast<unsigned char>(byte)) * 0x100000001B3;
  std::string text;
  for (; text.size() < kDigestLength; hash >>= 4) text += kHexadecimal[hash & 15];
  return text;
}

bool is_digest(std::string_view text) {
  return text.size() == kDigestLength && text.find_first_not_of(kHexadecimal) == std::string_view::npos;
}

fs::path configured_root() {
  std::string home = environment("HOME");
  if (std::string chosen = environment("FULMEN_CACHE_DIR"); !chosen.empty()) {
    return chosen.starts_with("~/") && !home.empty() ? home + chosen.substr(1) : chosen;
  }
  if (fs::path xdg = environment("XDG_CACHE_HOME"); xdg.is_absolute()) return xdg / "fulmen";
  return home.empty() ? fs::path() : fs::path(home) / ".cache" / "fulmen";
}

void make_private_folders(const fs::path& path) {
  if (mkdir(path.c_str(), S_IRWXU) == 0 || errno != ENOENT || !path.has_relative_path()) return;
  make_private_folders(path.parent_path());
  mkdir(path.c_str(), S_IRWXU);
}

// Whoever can write to an entry can run code in this process.
bool is_private(const struct stat& status) {
  return status.st_uid == geteuid() && (status.st_mode & (S_IWGRP | S_IWOTH)) == 0;
}

// The file that is read is the one that was checked, whatever happens to the folders above it.
std::string read_private_file(const fs::path& path) {
  Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK));
  struct stat status {};
  if (fstat(file.number(), &status) != 0 || !S_ISREG(status.st_mode)) return "";
  if (!is_private(status) || status.st_size > kLargestEntry) return "";
  futimens(file.number(), nullptr);  // Entries are removed in the order of this time.
  return file.read_all().value_or("");
}

// An entry holds its whole key, so two keys with one digest cannot be mistaken for each other.
std::string entry_head(const std::string& key) { return cat(key.size(), '\n', key); }

std::optional<std::string> read_entry(const fs::path& path, const std::string& key) {
  std::string entry = read_private_file(path);
  std::string head = entry_head(key);
  if (entry.size() < head.size() + kDigestLength || !entry.starts_with(head)) return std::nullopt;
  std::string contents = entry.substr(head.size() + kDigestLength);
  if (entry.compare(head.size(), kDigestLength, digest(contents)) != 0) return std::nullopt;
  return contents;
}

bool write_entry(const fs::path& path, const std::string& entry) {
  TemporaryFolder folder(path.parent_path());
  fs::path draft = folder.path() / "entry";
  if (folder.path().empty() || !write_file(draft, entry)) return false;
  std::error_code error;
  if (fs::is_directory(fs::symlink_status(path, error))) fs::remove_all(path, error);
  fs::rename(draft, path, error);
  return !error;
}

struct Entry {
  std::pair<time_t, int64_t> last_use;
  int64_t bytes;
  fs::path path;
};

// Oldest first. Also removes what killed processes left.
std::vector<Entry> list_entries(const fs::path& folder) {
  std::vector<Entry> entries;
  std::error_code error;
  for (fs::directory_iterator next(folder, error), end; !error && next != end; next.increment(error)) {
    std::string name = next->path().filename().string();
    struct stat status {};
    if (lstat(next->path().c_str(), &status) != 0) continue;
    if (is_digest(name) && !S_ISDIR(status.st_mode)) {
      entries.push_back({{status.st_mtim.tv_sec, status.st_mtim.tv_nsec}, status.st_size, next->path()});
    } else if (TemporaryFolder::is_name(name) && time(nullptr) - status.st_mtim.tv_sec > kAbandonedAfterSeconds) {
      std::error_code ignored;
      fs::remove_all(next->path(), ignored);
    }
  }
  std::ranges::sort(entries, {}, &Entry::last_use);
  return entries;
}

CacheUsage trim(const fs::path& folder, int64_t bytes) {
  std::vector<Entry> entries = list_entries(folder);
  CacheUsage usage{.entries = static_cast<int64_t>(entries.size())};
  for (const Entry& entry : entries) usage.bytes += entry.bytes;
  for (const Entry& entry : entries) {
    if (bytes > 0 && usage.bytes <= bytes) break;
    if (unlink(entry.path.c_str()) != 0 && errno != ENOENT) continue;
    --usage.entries;
    usage.bytes -= entry.bytes;
  }
  return usage;
}

// Listing the folder is slow, so each listing makes room for a share of the limit, which this process then fills.
void keep_within(int64_t limit, const fs::path& folder, int64_t bytes_added) {
  static ForkSafeMutex mutex;
  static std::map<std::pair<fs::path, int64_t>, int64_t> room;
  std::scoped_lock lock(mutex);
  int64_t& left = room[{folder, limit}];
  left -= bytes_added;
  if (left >= 0) return;
  left = limit / 32;
  trim(folder, limit - left);
}

}  // namespace

CacheFolder cache_folder() {
  fs::path root = configured_root();
  if (root.empty()) return {.problem = "neither FULMEN_CACHE_DIR nor HOME is set"};
  std::error_code error;
  fs::path path = fs::absolute(root / "kernels", error);
  if (error) return {root / "kernels", error.message()};
  make_private_folders(path);
  error.assign(errno, std::generic_category());
  struct stat status {};
  if (stat(path.c_str(), &status) != 0) return {path, "it cannot be made: " + error.message()};
  if (!S_ISDIR(status.st_mode)) return {path, "it is not a folder"};
  if (is_private(status)) return {path};
  return {path, status.st_uid == geteuid() ? "other users can write to it" : "it belongs to another user", true};
}

int64_t cache_limit() {
  std::string text = environment("FULMEN_CACHE_SIZE");
  if (text.empty()) return kDefaultLimit;
  int64_t count = 0;
  auto [unit, error] = std::from_chars(text.data(), text.data() + text.size(), count);
  int shift = 0;
  for (std::string_view known : {"", "K", "M", "G"}) {
    if (error == std::errc() && unit == known && count >= 0 && count <= INT64_MAX >> shift) return count << shift;
    shift += 10;
  }
  throw std::invalid_argument(cat(
      "FULMEN_CACHE_SIZE must be a whole number of bytes, or one that ends in K, M or G, not ", python_string(text)));
}

std::string cached(const std::string& key, const std::function<std::string()>& build) {
  CacheFolder folder = cache_folder();
  int64_t limit = cache_limit();
  if (!folder.problem.empty() || limit == 0) return build();
  fs::path path = folder.path / digest(key);
  if (std::optional<std::string> found = read_entry(path, key)) return *found;
  std::string contents = build();
  std::string entry = cat(entry_head(key), digest(contents), contents);
  auto bytes = static_cast<int64_t>(entry.size());
  if (bytes <= std::min(limit, kLargestEntry) && write_entry(path, entry)) keep_within(limit, folder.path, bytes);
  return contents;
}

std::optional<std::string> find_cached(const std::string& key) {
  CacheFolder folder = cache_folder();
  return folder.problem.empty() && cache_limit() > 0 ? read_entry(folder.path / digest(key), key) : std::nullopt;
}

CacheUsage trim_cache(int64_t bytes) {
  CacheFolder folder = cache_folder();
  return folder.problem.empty() ? trim(folder.path, bytes) : CacheUsage();
}

}  // namespace fulmen::kernels
