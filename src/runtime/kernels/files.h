#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace fulmen::kernels {

// Closes an open file at the end of the scope. With a negative number, everything fails.
class Descriptor {
 public:
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor();

  int number() const { return number_; }
  std::optional<std::string> read_all() const;
  bool write_all(std::string_view bytes) const;

 private:
  int number_;
};

std::optional<std::string> read_file(const std::filesystem::path& path);

// Whether all of `bytes` reached the file. A new one is private to this user.
bool write_file(const std::filesystem::path& path, std::string_view bytes);

// The path, size and modification time of a file, which change when a compiler is updated.
std::string file_identity(const std::filesystem::path& path);

// The value of an environment variable, or the empty string.
std::string environment(const char* name);

// A new folder that only this user can enter, removed with its contents at the end of the scope.
class TemporaryFolder {
 public:
  explicit TemporaryFolder(const std::filesystem::path& parent);
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder();

  static bool is_name(std::string_view name);

  // Empty if it could not be made.
  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

}  // namespace fulmen::kernels
