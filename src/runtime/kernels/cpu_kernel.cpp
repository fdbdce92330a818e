#include <algorithm>
#include <array>
#include <atomic>
#include <mutex>

#include "codegen/cpu/emit.h"
#include "codegen/cpu/lanes.h"
#include "runtime/kernels/backends.h"
#include "runtime/kernels/cpu_compiler.h"
#include "runtime/kernels/openmp.h"
#include "runtime/kernels/variants.h"

namespace fulmen::kernels {
namespace {

// Less work than this takes about as long as waking a thread.
constexpr int64_t kMinWorkPerThread = 1 << 16;

struct alignas(64) CacheLine {
  std::array<std::byte, 64> bytes;
};

// Kept by the thread that launches, where running out of memory can still be an exception.
std::byte* scratch_memory(int64_t bytes) {
  thread_local std::vector<CacheLine> lines;
  lines.resize(std::max(lines.size(), bytes / sizeof(CacheLine)));
  return reinterpret_cast<std::byte*>(lines.data());
}

void* load(const codegen::CpuSource& source, const fusion::Fusion& fusion) {
  std::optional<std::type_index> type = type_with_one_source(fusion);
  if (!type) return load_cpu_function(source.prelude + source.kernel, source.name);
  static ForkSafeMutex mutex;
  static std::unordered_map<std::type_index, std::atomic<void*>> functions;
  std::unique_lock lock(mutex);
  std::atomic<void*>& function = functions[*type];
  lock.unlock();
  if (function == nullptr) function = load_cpu_function(source.prelude + source.kernel, source.name);
  return function;
}

// One launch, and the threads that share it.
struct Team {
  using Function = int (*)(void* const* buffers, const int64_t* numbers, const void* zeros, void* scratch,
                           int64_t begin, int64_t end);

  void run(int64_t share, int64_t shares) {
    int found = function(buffers, numbers, cpu_zeros(), scratch + share * scratch_bytes, tasks * share / shares,
                         tasks * (share + 1) / shares);
    if (found != 0) fault = found;
  }

  static void run_share(void* data) {
    Team& team = *static_cast<Team*>(data);
    int64_t shares = std::min<int64_t>(team.openmp->team_size(), team.useful_threads);
    int64_t share = team.openmp->thread_number();
    if (share < shares) team.run(share, shares);
  }

  Function function;
  void* const* buffers;
  const int64_t* numbers;
  int64_t tasks;
  int64_t useful_threads;
  int64_t scratch_bytes;
  std::byte* scratch = nullptr;
  const OpenMp* openmp = nullptr;
  std::atomic<int> fault = 0;
};

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(fusion::Fusion fusion)
      : fusion_(std::move(fusion)),
        variants_([this](std::span<const int64_t> parameters) { return fusion::emit_cpu(fusion_, parameters); },
                  [this](const codegen::CpuSource& source) { return load(source, fusion_); }) {}

  void launch(void* const* buffers, std::span<const int64_t> parameters, const LaunchContext& context) override {
    thread_local Numbers passed;
    passed.clear();
    auto [variant, tasks] = variants_.prepare(parameters, passed);
    Team team{reinterpret_cast<Team::Function>(variant.function),
              buffers,
              passed.data(),
              tasks,
              std::min(tasks, evaluate(variant.source.work, parameters) / kMinWorkPerThread),
              variant.source.scratch_bytes};
    if (team.scratch_bytes != 0) team.scratch = scratch_memory(team.scratch_bytes * std::max(context.threads, 1));
    if (context.threads > 1 && team.useful_threads > 1) team.openmp = usable_openmp();
    if (team.openmp != nullptr) {
      // The whole team is woken even if some of it idles: GNU OpenMP ends the threads that a smaller team leaves out.
      team.openmp->parallel(Team::run_share, &team, context.threads, 0);
    } else {
      team.run(0, 1);
    }
    if (team.fault == 0) return;
    const auto& [exception, size] = fusion_.program.faults[team.fault - 1];
    throw KernelFault(exception, cat("index out of range for a dimension of size ", evaluate(size, parameters)));
  }

  const std::string& prepare(std::span<const int64_t> parameters) override {
    Numbers unused;
    return variants_.prepare(parameters, unused).variant.source.kernel;
  }

 private:
  fusion::Fusion fusion_;
  Variants<codegen::CpuSource> variants_;
};

}  // namespace

std::shared_ptr<Backend> make_cpu_backend(const fusion::Fusion& fusion) { return std::make_shared<CpuBackend>(fusion); }

void* cpu_zeros() {
  alignas(64) static std::array<int64_t, codegen::kMaxCpuLanes> zeros{};
  return zeros.data();
}

}  // namespace fulmen::kernels
