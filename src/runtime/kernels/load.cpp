#include <sched.h>

#include <algorithm>
#include <atomic>
#include <future>
#include <mutex>

#include "codegen/cuda/emit.h"
#include "fusion/fuse.h"
#include "runtime/kernels/backends.h"
#include "runtime/kernels/cpu_compiler.h"
#include "runtime/kernels/cuda_driver.h"
#include "runtime/kernels/nvrtc.h"

namespace fulmen {
namespace {

using KernelRef = std::shared_ptr<const Kernel>;

// For a fusion whose results have no elements.
class EmptyKernel final : public Kernel {
 public:
  void launch(void* const* /*buffers*/, const LaunchContext& /*context*/) const override {}
  const std::string& source() const override { return source_; }

 private:
  std::string source_;
};

// The kernels of this process, by the text of their programs.
class KernelTable {
 public:
  KernelRef find(const std::string& text) {
    std::scoped_lock lock(mutex_);
    auto found = kernels_.find(text);
    return found == kernels_.end() ? nullptr : found->second;
  }

  void add(const std::string& text, KernelRef kernel) {
    std::scoped_lock lock(mutex_);
    kernels_.emplace(text, std::move(kernel));
  }

 private:
  std::mutex mutex_;
  std::unordered_map<std::string, KernelRef> kernels_;
};

size_t usable_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof(cores), &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

// Runs `job` on 0, 1, ..., count - 1. If any throws, so does this, once all have stopped.
void run_in_parallel(size_t count, const std::function<void(size_t)>& job) {
  std::atomic<size_t> next = 0;
  auto work = [&] {
    for (size_t position = next++; position < count; position = next++) job(position);
  };
  std::vector<std::future<void>> helpers;
  while (helpers.size() + 1 < std::min(count, usable_cores())) helpers.push_back(std::async(std::launch::async, work));
  work();
  for (std::future<void>& helper : helpers) helper.get();
}

KernelRef make_kernel(const fusion::Program& program) {
  if (program.kept == 0) return std::make_shared<EmptyKernel>();
  return program.device.is_cuda() ? kernels::make_cuda_kernel(program) : kernels::make_cpu_kernel(program);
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
  for (const OpRef& op : trace.ops) {
    Op copy = *op;
    copy.args = op->args.with_tensors(move);
    copy.body.clear();
    std::ranges::transform(copy.results, copy.results.begin(), move);
    result.ops.push_back(std::make_shared<const Op>(std::move(copy)));
  }
  return result;
}

}  // namespace

std::vector<KernelRef> load_kernels(const std::vector<const Op*>& fusions) {
  static KernelTable table;
  std::vector<std::string> texts;
  std::vector<size_t> missing;
  std::unordered_set<std::string> seen;
  auto program = [&](size_t position) -> const fusion::Program& {
    return fusion::fusion_of(*fusions[position]).program;
  };
  for (size_t position = 0; position < fusions.size(); ++position) {
    const std::string& text = texts.emplace_back(fusion::print(program(position)));
    if (seen.insert(text).second && table.find(text) == nullptr) missing.push_back(position);
  }
  // The longest start first, so that the threads finish together.
  std::ranges::sort(missing, std::greater<>(), [&](size_t position) { return texts[position].size(); });
  run_in_parallel(missing.size(),
                  [&](size_t job) { table.add(texts[missing[job]], make_kernel(program(missing[job]))); });
  std::vector<KernelRef> loaded;
  loaded.reserve(texts.size());
  for (const std::string& text : texts) loaded.push_back(table.find(text));
  return loaded;
}

bool cpu_compiler_available() { return kernels::has_working_cpu_compiler(); }

bool cuda_compiler_available() {
  const kernels::CudaDriver* driver = kernels::cuda_driver();
  int devices = 0;
  if (driver != nullptr) driver->device_count(&devices);
  for (int index = 0; index < devices; ++index) {
    if (!kernels::nvrtc_supports(driver->architecture(index))) return false;
  }
  return kernels::has_nvrtc();
}

std::vector<std::string> compile_for_cuda(const Trace& flat_cpu_trace, const std::string& arch) {
  Trace fused = fusion::fuse(moved_to_gpu(flat_cpu_trace), [](Device) { return true; });
  std::vector<std::string> sources;
  std::vector<std::string> distinct;
  for (const OpRef& op : fused.ops) {
    if (!op->is(Family::kFusion) || fusion::fusion_of(*op).program.kept == 0) continue;
    codegen::CudaSource source = codegen::emit_cuda(fusion::fusion_of(*op).program, true);
    if (std::ranges::count(sources, source.kernel) == 0) distinct.push_back(source.prelude + source.kernel);
    sources.push_back(source.kernel);
  }
  run_in_parallel(distinct.size(), [&](size_t job) { kernels::compile_cubin(distinct[job], arch); });
  return sources;
}

}  // namespace fulmen
