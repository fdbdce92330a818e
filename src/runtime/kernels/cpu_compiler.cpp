#include "runtime/kernels/cpu_compiler.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <fstream>
#include <map>
#include <mutex>
#include <sstream>
#include <vector>

#include "base/text.h"
#include "runtime/kernels/disk_cache.h"
#include "runtime/kernels/files.h"

namespace fulmen::kernels {
namespace {

namespace fs = std::filesystem;
using Command = std::vector<std::string>;

// Nothing here lets the compiler change a floating-point result.
const Command& flags() {
  static const Command kFlags = {
    "-std=c++17",
    "-O2",
    "-fopenmp-simd",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-trapping-math",
#if defined(__x86_64__)
    "-march=native",
    "-mprefer-vector-width=512",
#else
    "-mcpu=native",
#endif
    "-fno-exceptions",
    "-fno-rtti",
    "-fno-stack-protector",
    "-fno-asynchronous-unwind-tables",
    "-w",
    "-pipe",
    "-fno-builtin",
    "-fPIC",
    "-shared",
    "-nostdlib"
  };
  return kFlags;
}

std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> parts;
  std::istringstream stream(text);
  for (std::string part; std::getline(stream, part, separator);) {
    if (!part.empty()) parts.push_back(part);
  }
  return parts;
}

// Empty if there is no such program.
std::string find_program(const std::string& name) {
  std::error_code ignored;
  auto is_program = [&](const fs::path& path) {
    return fs::is_regular_file(path, ignored) && access(path.c_str(), X_OK) == 0;
  };
  if (name.find('/') != std::string::npos) return is_program(name) ? name : "";
  for (const std::string& folder : split(environment("PATH"), ':')) {
    if (fs::path path = fs::path(folder) / name; is_program(path)) return path.string();
  }
  return "";
}

// $CXX may hold a launcher or options besides the compiler. Empty if there is none.
Command find_compiler() {
  if (Command chosen = split(environment("CXX"), ' '); !chosen.empty()) {
    chosen[0] = find_program(chosen[0]);
    return chosen[0].empty() ? Command() : chosen;
  }
  for (const char* name : {"g++", "c++", "clang++"}) {
    if (std::string path = find_program(name); !path.empty()) return {path};
  }
  return {};
}

// What `-march=native` depends on. A cache may be shared between machines.
const std::string& processor_identity() {
  static const std::string kIdentity = [] {
    std::string identity;
    std::ifstream info("/proc/cpuinfo");
    for (std::string line; std::getline(info, line) && !line.empty();) {
      for (const char* field : {"model", "flags", "Features", "CPU part", "isa", "cpu\t"}) {
        if (line.starts_with(field)) identity += line + '\n';
      }
    }
    return identity;
  }();
  return kIdentity;
}

// Whether the command ran and reported no failure. Its output goes to `log`.
bool run(Command command, const fs::path& log) {
  std::vector<char*> arguments;
  for (std::string& argument : command) arguments.push_back(argument.data());
  arguments.push_back(nullptr);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, log.c_str(), O_WRONLY | O_CREAT, S_IRUSR | S_IWUSR);
  posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
  pid_t child = 0;
  int error = posix_spawn(&child, arguments[0], &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) return false;
  // A process that ignores SIGCHLD gets no status, and the missing output file tells of a failure.
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) continue;
  return status == 0;
}

// Either may be read-only, full, or mounted so that nothing in it can run.
std::vector<fs::path> scratch_parents() {
  std::error_code ignored;
  return {fs::temp_directory_path(ignored), cache_folder()};
}

std::string compile(Command command, const std::string& source) {
  for (const fs::path& parent : scratch_parents()) {
    TemporaryFolder folder(parent);
    fs::path input = folder.path() / "kernel.cpp";
    if (folder.path().empty() || !write_file(input, source)) continue;
    fs::path output = folder.path() / "kernel.so";
    fs::path log = folder.path() / "log";
    command.insert(command.end(), {input.string(), "-o", output.string(), "-lm"});
    std::optional<std::string> library = run(command, log) ? read_file(output) : std::nullopt;
    if (!library) throw std::runtime_error(cat(command[0], " failed on a kernel:\n", read_file(log).value_or("")));
    return *library;
  }
  throw std::runtime_error("there is no writable folder in which to compile kernels");
}

// Loads a private copy, so that nothing done to the cache can disturb running code.
void* load(const std::string& library, const std::string& name) {
  std::string problem = "no folder is writable";
  for (const fs::path& parent : scratch_parents()) {
    TemporaryFolder folder(parent);
    fs::path path = folder.path() / "kernel.so";
    if (folder.path().empty() || !write_file(path, library)) continue;
    void* handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (void* function = handle != nullptr ? dlsym(handle, name.c_str()) : nullptr) return function;
    problem = dlerror();  // NOLINT(concurrency-mt-unsafe): the message is thread-local.
  }
  throw std::runtime_error("cannot load a compiled kernel: " + problem);
}

}  // namespace

void* load_cpu_function(const std::string& source, const std::string& name) {
  Command command = find_compiler();
  if (command.empty()) throw std::runtime_error("no C++ compiler was found");
  std::string key;
  for (const std::string& word : command) {
    if (std::string program = find_program(word); !program.empty()) key += file_identity(program) + '\n';
  }
  command.insert(command.end(), flags().begin(), flags().end());
  key += cat(join(command, " "), '\n', processor_identity(), source);
  return load(cached(key, [&] { return compile(command, source); }), name);
}

bool has_working_cpu_compiler() {
  static std::mutex mutex;
  static std::map<Command, bool> verdicts;
  std::scoped_lock lock(mutex);
  auto [verdict, is_new] = verdicts.try_emplace(find_compiler(), true);
  try {
    if (is_new) load_cpu_function("extern \"C\" int kernel() { return __builtin_bit_cast(int, 0.0f); }\n", "kernel");
  } catch (const std::runtime_error&) {
    verdict->second = false;
  }
  return verdict->second;
}

}  // namespace fulmen::kernels
