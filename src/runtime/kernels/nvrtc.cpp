#include "runtime/kernels/nvrtc.h"

#include <dlfcn.h>

#include <algorithm>
#include <mutex>
#include <optional>
#include <vector>

#include "base/text.h"
#include "runtime/kernel.h"
#include "runtime/kernels/disk_cache.h"
#include "runtime/kernels/files.h"
#include "runtime/kernels/symbol_finder.h"
#include "runtime/kernels/system_fault.h"

namespace fulmen {
namespace kernels {
namespace {

namespace fs = std::filesystem;

// The part of NVRTC's C interface that is used. Every function gives 0 on success.
struct Nvrtc {
  using Program = void*;
  int (*create_program)(Program*, const char*, const char*, int, const char* const*, const char* const*);
  int (*compile_program)(Program, int, const char* const*);
  int (*destroy_program)(Program*);
  int (*log_size)(Program, size_t*);
  int (*log)(Program, char*);
  int (*cubin_size)(Program, size_t*);
  int (*cubin)(Program, char*);

  int version;  // 1208 for 12.8.
  std::vector<int> architectures;
  std::string path;
  std::string identity;
};

struct Search {
  std::mutex mutex;
  std::vector<std::string> folders;
  std::optional<Nvrtc> found;  // Never changes once it is set.
};

Search& search() {
  static Search state;
  return state;
}

// NVRTC opens its built-ins by name, which fails in a folder that the loader does not search unless they are loaded.
void load_builtins(const fs::path& library, int major, int minor) {
  fs::path builtins = library.parent_path() / cat("libnvrtc-builtins.so.", major, ".", minor);
  dlopen(builtins.c_str(), RTLD_LAZY | RTLD_LOCAL);
}

std::optional<Nvrtc> bind(void* library) {
  if (library == nullptr) return std::nullopt;
  SymbolFinder find{library};
  Nvrtc nvrtc{};
  int (*version)(int*, int*) = nullptr;
  int (*count_architectures)(int*) = nullptr;
  int (*list_architectures)(int*) = nullptr;
  find(version, "nvrtcVersion");
  find(count_architectures, "nvrtcGetNumSupportedArchs");
  find(list_architectures, "nvrtcGetSupportedArchs");
  find(nvrtc.create_program, "nvrtcCreateProgram");
  find(nvrtc.compile_program, "nvrtcCompileProgram");
  find(nvrtc.destroy_program, "nvrtcDestroyProgram");
  find(nvrtc.log_size, "nvrtcGetProgramLogSize");
  find(nvrtc.log, "nvrtcGetProgramLog");
  find(nvrtc.cubin_size, "nvrtcGetCUBINSize");
  find(nvrtc.cubin, "nvrtcGetCUBIN");
  int major = 0;
  int minor = 0;
  int count = 0;
  Dl_info place{};
  if (!find.found_all || version(&major, &minor) != 0 || count_architectures(&count) != 0 ||
      dladdr(reinterpret_cast<void*>(version), &place) == 0) {
    return std::nullopt;
  }
  nvrtc.architectures.resize(count);
  list_architectures(nvrtc.architectures.data());
  load_builtins(place.dli_fname, major, minor);
  nvrtc.version = major * 100 + minor;
  nvrtc.path = place.dli_fname;
  nvrtc.identity = cat("NVRTC ", nvrtc.version, " ", file_identity(place.dli_fname));
  return nvrtc;
}

// Throws SystemFault if there is none.
const Nvrtc& find_nvrtc() {
  Search& state = search();
  std::scoped_lock lock(state.mutex);
  if (std::string chosen = environment("FULMEN_NVRTC"); !state.found && !chosen.empty()) {
    state.found = bind(dlopen(chosen.c_str(), RTLD_LAZY | RTLD_LOCAL));
    if (!state.found)
      throw SystemFault(cat("FULMEN_NVRTC is ", python_string(chosen), ", which does not load as NVRTC"));
  }
  auto attempt = [&](const fs::path& folder, int mode) {
    for (const char* name : {"libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so.11.2"}) {
      if (!state.found) state.found = bind(dlopen((folder / name).c_str(), RTLD_LAZY | RTLD_LOCAL | mode));
    }
  };
  attempt("", RTLD_NOLOAD);
  for (const std::string& folder : state.folders) attempt(folder, 0);
  attempt("", 0);
  if (!state.found) throw SystemFault("libnvrtc is neither beside PyTorch nor among the system's libraries");
  return *state.found;
}

std::string compile(const Nvrtc& nvrtc, const std::string& source, const std::vector<std::string>& options) {
  Nvrtc::Program program = nullptr;
  if (nvrtc.create_program(&program, source.c_str(), "kernel.cu", 0, nullptr, nullptr) != 0) {
    throw std::runtime_error("NVRTC could not start");
  }
  std::vector<const char*> arguments;
  arguments.reserve(options.size());
  for (const std::string& option : options) arguments.push_back(option.c_str());
  bool succeeded = nvrtc.compile_program(program, static_cast<int>(arguments.size()), arguments.data()) == 0;
  size_t size = 0;
  (succeeded ? nvrtc.cubin_size : nvrtc.log_size)(program, &size);
  std::string output(size, '\0');
  (succeeded ? nvrtc.cubin : nvrtc.log)(program, output.data());
  nvrtc.destroy_program(&program);
  if (!succeeded || output.empty()) throw std::runtime_error("NVRTC failed on a kernel:\n" + output);
  return output;
}

}  // namespace

bool has_nvrtc() { return nvrtc_problem({}).empty(); }

std::pair<int, std::string> nvrtc_version_and_path() { return {find_nvrtc().version, find_nvrtc().path}; }

std::string nvrtc_problem(const std::vector<int>& architectures) {
  try {
    const Nvrtc& nvrtc = find_nvrtc();
    for (int architecture : architectures) {
      if (std::ranges::count(nvrtc.architectures, architecture) != 0) continue;
      return cat(nvrtc.path, " cannot compile for sm_", architecture);
    }
    return "";
  } catch (const SystemFault& fault) {
    return fault.what();
  }
}

std::string compile_cubin(const std::string& source, const std::string& arch) {
  const Nvrtc& nvrtc = find_nvrtc();
  // Contraction would let a product be rounded in one place and not in another.
  std::vector<std::string> options = {"--gpu-architecture=" + arch, "--std=c++17", "--fmad=false",
                                      "--device-as-default-execution-space", "-w"};
  if (nvrtc.version >= 1204) options.emplace_back("--minimal");
  // NVRTC's own cache would repeat ours, and it starts the driver.
  if (nvrtc.version >= 1209) options.emplace_back("--no-cache");
  std::string key = cat(nvrtc.identity, '\n', join(options, " "), '\n', source);
  return cached(key, [&] { return compile(nvrtc, source, options); });
}

}  // namespace kernels

void set_library_folders(std::vector<std::string> folders) {
  std::scoped_lock lock(kernels::search().mutex);
  kernels::search().folders = std::move(folders);
}

}  // namespace fulmen
