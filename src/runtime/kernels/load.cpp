#include <algorithm>
#include <mutex>
#include <set>

#include "base/progress.h"
#include "base/timings.h"
#include "runtime/kernels/backends.h"
#include "runtime/kernels/bound_kernel.h"
#include "runtime/kernels/cpu_compiler.h"
#include "runtime/kernels/cuda_driver.h"
#include "runtime/kernels/nvrtc.h"
#include "runtime/kernels/parallel.h"
#include "symbolic/assumptions.h"

namespace fulmen {
namespace {

using KernelRef = std::shared_ptr<const Kernel>;

// Equal programs share their compiled code, for as long as the process lives.
std::shared_ptr<kernels::Backend> backend_for(const fusion::Fusion& fusion) {
  static std::mutex mutex;
  static std::unordered_map<std::string, std::shared_ptr<kernels::Backend>> backends;
  std::string text = fusion::print(fusion);
  std::scoped_lock lock(mutex);
  std::shared_ptr<kernels::Backend>& backend = backends[text];
  if (backend == nullptr) {
    backend = fusion.program.device.is_cuda() ? kernels::make_cuda_backend(fusion) : kernels::make_cpu_backend(fusion);
  }
  return backend;
}

// Only a template that is slow to compile is worth writing twice.
bool has_known_source(const fusion::Fusion& fusion, std::set<std::string>& sources) {
  if (!fusion.program.device.is_cuda() || fusion.instance == nullptr || !fusion.instance->is_slow_to_compile())
    return false;
  Assumptions::Scope none(nullptr);
  return !sources.insert(fusion::emit_cuda(fusion, kernels::likely_parameters(fusion), true).kernel).second;
}

std::vector<int> gpu_architectures() {
  const kernels::CudaDriver* driver = kernels::cuda_driver();
  int devices = 0;
  if (driver != nullptr) driver->device_count(&devices);
  std::vector<int> architectures;
  for (int index = 0; index < devices; ++index) architectures.push_back(driver->architecture(index));
  return architectures;
}

}  // namespace

std::vector<KernelRef> load_kernels(const std::vector<const Op*>& fusions) {
  Timed timed("kernel compilation");
  std::vector<KernelRef> loaded;
  std::vector<size_t> distinct;
  std::set<std::pair<const kernels::Backend*, Numbers>> seen;
  std::set<std::type_index> seen_types;
  for (const Op* op : fusions) {
    const fusion::Fusion& fusion = fusion::fusion_of(*op);
    std::shared_ptr<kernels::Backend> backend = backend_for(fusion);
    std::optional<std::type_index> type = type_with_one_source(fusion);
    bool is_new =
        type ? seen_types.insert(*type).second : seen.emplace(backend.get(), kernels::likely_parameters(fusion)).second;
    if (is_new) distinct.push_back(loaded.size());
    loaded.push_back(kernels::bind(*op, std::move(backend)));
  }
  // The longest start first, so that the threads finish together.
  std::ranges::sort(distinct, std::greater<>(), [&](size_t position) {
    const fusion::Fusion& fusion = fusion::fusion_of(*fusions[position]);
    bool is_slow = fusion.instance != nullptr && fusion.instance->is_slow_to_compile();
    return is_slow ? SIZE_MAX : fusion.program.instructions.size();
  });
  // Those with the source of another come after it, and so find it in the cache.
  std::set<std::string> sources;
  std::vector<size_t> twins;
  std::erase_if(distinct, [&](size_t position) {
    bool is_twin = has_known_source(fusion::fusion_of(*fusions[position]), sources);
    if (is_twin) twins.push_back(position);
    return is_twin;
  });
  kernels::run_in_parallel(distinct.size(), [&](size_t job) {
    Progress::report(cat("kernel ", job + 1, " of ", distinct.size()));
    loaded[distinct[job]]->source();
  });
  kernels::run_in_parallel(twins.size(), [&](size_t job) { loaded[twins[job]]->source(); });
  return loaded;
}

bool cpu_compiler_available() { return kernels::cpu_compiler_problem().empty(); }

std::string cuda_compiler_problem() { return kernels::nvrtc_problem(gpu_architectures()); }

bool cuda_compiler_available() { return cuda_compiler_problem().empty(); }

}  // namespace fulmen
