#include <algorithm>
#include <atomic>
#include <future>
#include <mutex>
#include <set>

#include "base/interruption.h"
#include "base/progress.h"
#include "base/timings.h"
#include "fusion/fuse.h"
#include "fusion/select_attention.h"
#include "passes/attention/canonicalize_attention.h"
#include "passes/autodiff/inline_backward.h"
#include "passes/matmul/canonicalize.h"
#include "passes/simplify/cse.h"
#include "passes/simplify/dce.h"
#include "passes/simplify/flatten.h"
#include "runtime/kernels/backends.h"
#include "runtime/kernels/bound_kernel.h"
#include "runtime/kernels/cpu_compiler.h"
#include "runtime/kernels/cuda_driver.h"
#include "runtime/kernels/nvrtc.h"
#include "runtime/kernels/processor.h"
#include "runtime/options.h"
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

// Runs `job` on 0, 1, ..., count - 1. If any throws, so does this, once those under way have ended.
void run_in_parallel(size_t count, const std::function<void(size_t)>& job) {
  std::atomic<size_t> next = 0;
  auto work = [&] {
    try {
      for (size_t position = next++; position < count; position = next++) {
        check_for_interruption();
        job(position);
      }
    } catch (...) {
      next = count;
      throw;
    }
  };
  std::vector<std::future<void>> helpers;
  while (helpers.size() + 1 < std::min(count, kernels::usable_cores()))
    helpers.push_back(std::async(std::launch::async, work));
  work();
  for (std::future<void>& helper : helpers) helper.get();
}

// The ops that are not fused are never run, so their arguments that name a device can stay.
Trace moved_to_gpu(const Trace& trace) {
  constexpr Device kGpu{Device::kCuda, 0};
  ValueMap<Value> moved;
  auto move = [&](const Value& value) {
    TensorType type = value.type();
    type.device = kGpu;
    return moved.try_emplace(value, value.name(), type).first->second;
  };
  Trace result = trace.without_ops();
  std::ranges::transform(result.inputs, result.inputs.begin(), move);
  std::ranges::transform(result.outputs, result.outputs.begin(), move);
  std::function<OpRef(const OpRef&)> move_op = [&](const OpRef& op) {
    Op copy = *op;
    copy.args = op->args.with_tensors(move);
    std::ranges::transform(copy.body, copy.body.begin(), move_op);
    std::ranges::transform(copy.results, copy.results.begin(), move);
    return std::make_shared<const Op>(std::move(copy));
  };
  std::ranges::transform(trace.ops, std::back_inserter(result.ops), move_op);
  return result;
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
  run_in_parallel(distinct.size(), [&](size_t job) {
    Progress::report(cat("kernel ", job + 1, " of ", distinct.size()));
    loaded[distinct[job]]->source();
  });
  run_in_parallel(twins.size(), [&](size_t job) { loaded[twins[job]]->source(); });
  return loaded;
}

bool cpu_compiler_available() { return kernels::cpu_compiler_problem().empty(); }

std::string cuda_compiler_problem() { return kernels::nvrtc_problem(gpu_architectures()); }

bool cuda_compiler_available() { return cuda_compiler_problem().empty(); }

std::vector<std::string> compile_for_cuda(const Trace& flat_cpu_trace, const std::string& arch) {
  Assumptions::Scope none(nullptr);
  kernels::Gpu gpu = kernels::named_gpu(arch, "the architecture");
  kernels::Options options = read_options(gpu);
  options.is_inference = !calls_backward(flat_cpu_trace);
  Trace moved = canonicalize_attention(moved_to_gpu(open_matmuls(flat_cpu_trace)), {}, {}, false);
  moved = flatten(fusion::select_attention(moved, {}, options, {}));
  moved = eliminate_dead_code(eliminate_common_subexpressions(moved));
  Trace fused = fusion::prepare_and_fuse(canonicalize_matmuls(moved), options);
  std::vector<std::string> sources;
  std::vector<codegen::CudaSource> distinct;
  std::set<std::string> seen;
  for (const OpRef& op : fused.ops) {
    if (!op->is(Family::kFusion) || fusion::fusion_of(*op).program.kept == 0) continue;
    const fusion::Fusion& fusion = fusion::fusion_of(*op);
    codegen::CudaSource source = fusion::emit_cuda(fusion, kernels::likely_parameters(fusion), true);
    if (seen.insert(source.kernel).second) distinct.push_back(source);
    sources.push_back(
        cat("// ", print(*op), "\n// ", source.tasks, " blocks of ", source.threads, " threads\n", source.kernel));
  }
  run_in_parallel(distinct.size(), [&](size_t job) {
    kernels::compile_cubin(distinct[job].prelude + distinct[job].kernel, distinct[job].target(gpu.architecture));
  });
  return sources;
}

}  // namespace fulmen
