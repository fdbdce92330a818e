#include "runtime/kernels/disk_cache.h"

#include <sys/stat.h>
#include <unistd.h>

#include "base/text.h"
#include "runtime/kernels/files.h"

namespace fulmen::kernels {
namespace {

namespace fs = std::filesystem;

constexpr size_t kDigestLength = 16;

// 64-bit FNV-1a, in hexadecimal.
std::string digest(std::string_view bytes) {
  uint64_t hash = 0xCBF29CE484222325;
  for (char byte : bytes) hash = (hash ^ static_cast<unsigned char>(byte)) * 0x100000001B3;
  std::string text;
  for (; text.size() < kDigestLength; hash >>= 4) text += "0123456789abcdef"[hash & 15];
  return text;
}

fs::path configured_root() {
  if (std::string chosen = environment("FULMEN_CACHE_DIR"); !chosen.empty()) return chosen;
  if (fs::path xdg = environment("XDG_CACHE_HOME"); xdg.is_absolute()) return xdg / "fulmen";
  std::string home = environment("HOME");
  return home.empty() ? fs::path() : fs::path(home) / ".cache" / "fulmen";
}

// An entry holds its whole key, so two keys with one digest cannot be mistaken for each other.
std::string entry_head(const std::string& key) { return cat(key.size(), '\n', key); }

std::optional<std::string> read_entry(const fs::path& path, const std::string& key) {
  std::string entry = read_file(path).value_or("");
  std::string head = entry_head(key);
  if (entry.size() < head.size() + kDigestLength || !entry.starts_with(head)) return std::nullopt;
  std::string contents = entry.substr(head.size() + kDigestLength);
  if (entry.compare(head.size(), kDigestLength, digest(contents)) != 0) return std::nullopt;
  return contents;
}

void write_entry(const fs::path& path, const std::string& key, const std::string& contents) {
  TemporaryFolder folder(path.parent_path());
  fs::path draft = folder.path() / "entry";
  std::error_code ignored;
  if (!folder.path().empty() && write_file(draft, cat(entry_head(key), digest(contents), contents))) {
    fs::rename(draft, path, ignored);
  }
}

}  // namespace

fs::path cache_folder() {
  fs::path root = configured_root();
  if (root.empty()) return {};
  std::error_code ignored;
  fs::create_directories(root, ignored);
  fs::path folder = fs::absolute(root / "kernels", ignored);
  mkdir(folder.c_str(), S_IRWXU);
  // Whoever can write here can run code in this process.
  struct stat status {};
  bool is_private = stat(folder.c_str(), &status) == 0 && S_ISDIR(status.st_mode) && status.st_uid == geteuid() &&
                    (status.st_mode & (S_IWGRP | S_IWOTH)) == 0;
  return is_private ? folder : fs::path();
}

std::string cached(const std::string& key, const std::function<std::string()>& build) {
  fs::path folder = cache_folder();
  if (folder.empty()) return build();
  fs::path path = folder / digest(key);
  if (std::optional<std::string> found = read_entry(path, key)) return *found;
  std::string contents = build();
  write_entry(path, key, contents);
  return contents;
}

}  // namespace fulmen::kernels
