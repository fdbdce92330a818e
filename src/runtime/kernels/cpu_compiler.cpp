#include "runtime/kernels/cpu_compiler.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <fstream>
#include <sstream>
#include <vector>

#include "base/text.h"
#include "runtime/kernels/disk_cache.h"
#include "runtime/kernels/files.h"
#include "runtime/kernels/system_fault.h"

namespace fulmen::kernels {
namespace {

namespace fs = std::filesystem;
using Command = std::vector<std::string>;

constexpr const char* kTrivialSource = "extern \"C\" int kernel() { return __builtin_bit_cast(int, 0.0f); }\n";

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

// $CXX is a program, whose path may have spaces, or else words: a launcher or options besides the compiler.
Command find_compiler() {
  std::string chosen = environment("CXX");
  if (Command words = split(chosen, ' '); !words.empty()) {
    if (std::string whole = find_program(chosen); !whole.empty()) return {whole};
    words[0] = find_program(words[0]);
    if (words[0].empty()) throw SystemFault(cat("CXX is ", python_string(chosen), ", which is not a program"));
    return words;
  }
  for (const char* name : {"g++", "c++", "clang++"}) {
    if (std::string path = find_program(name); !path.empty()) return {path};
  }
  throw SystemFault("CXX is not set, and none of g++, c++ and clang++ is on the PATH");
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

std::vector<char*> pointers(std::vector<std::string>& words) {
  std::vector<char*> all;
  for (std::string& word : words) all.push_back(word.data());
  all.push_back(nullptr);
  return all;
}

// Gives what went wrong, or nothing. All that the command writes, its own temporary files too, goes into `folder`.
std::string run(Command command, const fs::path& folder) {
  std::vector<std::string> variables = {"TMPDIR=" + folder.string()};
  for (char** variable = environ; *variable != nullptr; ++variable) {
    if (!std::string_view(*variable).starts_with("TMPDIR=")) variables.emplace_back(*variable);
  }
  fs::path log = folder / "log";
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, log.c_str(), O_WRONLY | O_CREAT, S_IRUSR | S_IWUSR);
  posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
  pid_t child = 0;
  int error =
      posix_spawn(&child, command[0].c_str(), &actions, nullptr, pointers(command).data(), pointers(variables).data());
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) return "could not start: " + std::generic_category().message(error);
  // A process that ignores SIGCHLD gets no status, and the missing output file tells of a failure.
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) continue;
  if (WIFSIGNALED(status)) throw SystemFault(cat(command[0], " was killed by signal ", WTERMSIG(status)));
  if (status == 0) return "";
  std::string output = read_file(log).value_or("");
  return cat("failed with status ", WEXITSTATUS(status), output.empty() ? "" : ":\n", output);
}

// Either may be read-only, full, or mounted so that nothing in it can run.
std::vector<fs::path> scratch_parents() {
  std::error_code error;
  fs::path temporary = fs::temp_directory_path(error);
  std::vector<fs::path> parents = {error ? "/tmp" : fs::absolute(temporary, error)};
  if (CacheFolder cache = cache_folder(); cache.problem.empty()) parents.push_back(cache.path);
  return parents;
}

struct Attempt {
  std::optional<std::string> library;
  std::string problem;
  bool is_sources_fault = false;
};

Attempt compile_under(const fs::path& parent, const Command& compiler, const std::string& source) {
  TemporaryFolder folder(parent);
  fs::path input = folder.path() / "kernel.cpp";
  fs::path output = folder.path() / "kernel.so";
  if (folder.path().empty() || !write_file(input, source)) {
    return {.problem = cat("cannot write to ", parent.string(), ": ", std::generic_category().message(errno))};
  }
  Command command = compiler;
  command.insert(command.end(), {input.string(), "-o", output.string(), "-lm"});
  std::string problem = run(command, folder.path());
  if (std::optional<std::string> library = read_file(output); problem.empty() && library) return {library};
  // A compiler says that it ran out of space only if it has the space to say so.
  bool has_room = write_file(output, std::string(size_t{4} << 20, 'x'));
  if (!has_room)
    return {.problem = cat("cannot write to ", parent.string(), ": ", std::generic_category().message(errno))};
  return {.problem = cat(command[0], " ", problem.empty() ? "gave no library" : problem),
          .is_sources_fault = source != kTrivialSource && compile_under(parent, compiler, kTrivialSource).library};
}

std::string compile(const Command& compiler, const std::string& source) {
  std::vector<std::string> problems;
  for (const fs::path& parent : scratch_parents()) {
    Attempt attempt = compile_under(parent, compiler, source);
    if (attempt.library) return *attempt.library;
    if (attempt.is_sources_fault) throw std::runtime_error("a kernel does not compile: " + attempt.problem);
    if (problems.empty() || problems.back() != attempt.problem) problems.push_back(attempt.problem);
  }
  throw SystemFault(join(problems, "; "));
}

// The loader takes two libraries with one path for the same, so each file in memory is named in a way of its own.
std::string unique_path(const Descriptor& file) {
  static std::atomic<uint64_t> count = 0;
  std::string path = "/proc/self/fd/";
  for (uint64_t bits = ++count; bits != 0; bits >>= 1) path += (bits & 1) != 0 ? "./" : ".//";
  return cat(path, file.number());
}

// Loads a private copy, so that nothing done to the cache can disturb running code.
void* load(const std::string& library, const std::string& name) {
  std::string problem = "no folder is writable";
  auto load_from = [&](const std::string& path) {
    void* handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    void* function = handle != nullptr ? dlsym(handle, name.c_str()) : nullptr;
    if (function == nullptr) problem = dlerror();  // NOLINT(concurrency-mt-unsafe): the message is thread-local.
    return function;
  };
  for (const fs::path& parent : scratch_parents()) {
    TemporaryFolder folder(parent);
    fs::path path = folder.path() / "kernel.so";
    if (folder.path().empty() || !write_file(path, library)) continue;
    if (void* function = load_from(path)) return function;
  }
  // Last, since a debugger would look for this path among its own files.
  Descriptor memory(memfd_create("fulmen-kernel", MFD_CLOEXEC));
  if (void* function = memory.write_all(library) ? load_from(unique_path(memory)) : nullptr) return function;
  throw SystemFault("a compiled kernel does not load: " + problem);
}

void* build_and_load(const std::string& source, const std::string& name) {
  Command command = find_compiler();
  std::string key;
  for (const std::string& word : command) {
    if (std::string program = find_program(word); !program.empty()) key += file_identity(program) + '\n';
  }
  command.insert(command.end(), flags().begin(), flags().end());
  key += cat(join(command, " "), '\n', processor_identity(), source);
  auto build = [&] { return compile(command, source); };
  // Without that identity, an entry might be for another processor.
  return load(processor_identity().empty() ? build() : cached(key, build), name);
}

}  // namespace

void* load_cpu_function(const std::string& source, const std::string& name) {
  try {
    return build_and_load(source, name);
  } catch (const SystemFault& fault) {
    throw SystemFault(cat("Fulmen cannot build a CPU kernel: ", fault.what()));
  }
}

std::vector<std::string> cpu_compiler() { return find_compiler(); }

std::string cpu_compiler_problem() {
  try {
    build_and_load(kTrivialSource, "kernel");
    return "";
  } catch (const SystemFault& fault) {
    return fault.what();
  }
}

}  // namespace fulmen::kernels
