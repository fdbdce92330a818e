#include "runtime/kernels/openmp.h"

#include <dlfcn.h>
#include <pthread.h>

#include <optional>

namespace fulmen::kernels {
namespace {

constexpr int kSoftPause = 1;

int (*pause_threads)(int kind) = nullptr;
thread_local bool has_paused = false;
bool has_lost_threads = false;

// GNU's runtime does not notice a fork, so its idle threads are ended first. It starts new ones when it needs them.
void prepare_for_forks(void* function_of_runtime) {
  Dl_info place{};
  void* runtime = dladdr(function_of_runtime, &place) != 0 ? dlopen(place.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : nullptr;
  if (dlsym(runtime, "__kmpc_fork_call") != nullptr) return;  // LLVM's or Intel's, which do notice.
  pause_threads = reinterpret_cast<int (*)(int)>(dlsym(runtime, "omp_pause_resource_all"));
  pthread_atfork([] { has_paused = pause_threads != nullptr && pause_threads(kSoftPause) == 0; }, nullptr,
                 [] { has_lost_threads |= !has_paused; });
}

std::optional<OpenMp> find_openmp() {
  for (void* scope : {dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD), static_cast<void*>(RTLD_DEFAULT)}) {
    OpenMp found{reinterpret_cast<decltype(OpenMp::parallel)>(dlsym(scope, "GOMP_parallel")),
                 reinterpret_cast<int (*)()>(dlsym(scope, "omp_get_thread_num")),
                 reinterpret_cast<int (*)()>(dlsym(scope, "omp_get_num_threads"))};
    if (found.parallel == nullptr || found.thread_number == nullptr || found.team_size == nullptr) continue;
    prepare_for_forks(reinterpret_cast<void*>(found.parallel));
    return found;
  }
  return std::nullopt;
}

}  // namespace

const OpenMp* usable_openmp() {
  static const std::optional<OpenMp> kFound = find_openmp();
  return kFound && !has_lost_threads ? &*kFound : nullptr;
}

}  // namespace fulmen::kernels
