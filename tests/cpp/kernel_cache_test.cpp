#include <gtest/gtest.h>

#include "runtime/kernel.h"
#include "runtime/kernels/disk_cache.h"
#include "runtime/kernels/files.h"

namespace fulmen::kernels {
namespace {

namespace fs = std::filesystem;

// NOLINTBEGIN(concurrency-mt-unsafe)
class ScopedVariable {
 public:
  ScopedVariable(const char* name, const std::string& value) : name_(name), earlier_(environment(name)) {
    setenv(name, value.c_str(), 1);
  }
  ScopedVariable(const ScopedVariable&) = delete;
  ScopedVariable& operator=(const ScopedVariable&) = delete;
  ~ScopedVariable() { earlier_.empty() ? unsetenv(name_) : setenv(name_, earlier_.c_str(), 1); }

 private:
  const char* name_;
  std::string earlier_;
};
// NOLINTEND(concurrency-mt-unsafe)

class DiskCache : public ::testing::Test {
 protected:
  std::string fetch(const std::string& key) {
    return cached(key, [&] {
      ++builds_;
      return "code for " + key;
    });
  }

  TemporaryFolder folder_{fs::temp_directory_path()};
  ScopedVariable variable_{"FULMEN_CACHE_DIR", folder_.path().string()};
  int builds_ = 0;
};

TEST_F(DiskCache, FindsOnlyWhatWasBuilt) {
  EXPECT_EQ(find_cached("a"), std::nullopt);
  fetch("a");
  EXPECT_EQ(find_cached("a"), "code for a");
  EXPECT_EQ(find_cached("b"), std::nullopt);
}

TEST_F(DiskCache, BuildsEachKeyOnce) {
  for (const char* key : {"a", "b", "a", "b"}) EXPECT_EQ(fetch(key), std::string("code for ") + key);
  EXPECT_EQ(builds_, 2);
  EXPECT_EQ(fs::status(cache_folder().path).permissions(), fs::perms::owner_all);
}

TEST_F(DiskCache, RebuildsADamagedEntry) {
  fetch("a");
  fs::path path = fs::directory_iterator(cache_folder().path)->path();
  std::string entry = read_file(path).value_or("");
  for (const std::string& damaged :
       {std::string(), entry.substr(0, entry.size() - 1), entry + "x", "x" + entry.substr(1)}) {
    write_file(path, damaged);
    EXPECT_EQ(fetch("a"), "code for a");
    EXPECT_EQ(read_file(path), entry);
  }
}

TEST_F(DiskCache, WorksWithoutAFolder) {
  write_file(folder_.path() / "file", "");
  ScopedVariable unusable("FULMEN_CACHE_DIR", (folder_.path() / "file" / "cache").string());
  EXPECT_EQ(fetch("a"), "code for a");
}

TEST_F(DiskCache, IgnoresAFolderThatOthersCanWriteTo) {
  fetch("a");
  fs::permissions(cache_folder().path, fs::perms::all);
  fetch("a");
  EXPECT_EQ(builds_, 2);
}

TEST_F(DiskCache, StaysWithinItsLimit) {
  ScopedVariable limit("FULMEN_CACHE_SIZE", "4K");
  for (int key = 0; key < 500; ++key) {
    fetch(std::to_string(key));
    ASSERT_LE(trim_cache(INT64_MAX).bytes, 4096);
  }
  EXPECT_GT(trim_cache(INT64_MAX).bytes, 3800);
  EXPECT_EQ(trim_cache(0).entries, 0);
}

TEST_F(DiskCache, KeepsNothingThatIsLargerThanItsLimit) {
  for (const char* size : {"0", "10"}) {
    ScopedVariable limit("FULMEN_CACHE_SIZE", size);
    EXPECT_EQ(fetch("a"), "code for a");
    EXPECT_TRUE(fs::is_empty(cache_folder().path));
  }
}

TEST(CpuCompiler, OneThatIsMissingOrBrokenIsNotAvailable) {
  for (const char* compiler : {"/no/such/compiler", "false", "true"}) {
    ScopedVariable variable("CXX", compiler);
    EXPECT_FALSE(cpu_compiler_available()) << compiler;
  }
}

}  // namespace
}  // namespace fulmen::kernels
