#include <algorithm>
#include <array>
#include <atomic>

#include "codegen/cpu/emit.h"
#include "codegen/cpu/lanes.h"
#include "codegen/kernel_name.h"
#include "runtime/kernels/backends.h"
#include "runtime/kernels/cpu_compiler.h"
#include "runtime/kernels/openmp.h"
#include "runtime/kernels/variants.h"

namespace fulmen::kernels {
namespace {

// Less work than this takes about as long as waking a thread.
constexpr int64_t kMinWorkPerThread = 1 << 16;

// One launch, and the threads that share it.
struct Team {
  using Function = int (*)(void* const* buffers, const int64_t* numbers, const void* zeros, int64_t begin, int64_t end);

  void run(int64_t begin, int64_t end) {
    if (int found = function(buffers, numbers, cpu_zeros(), begin, end)) fault = found;
  }

  static void run_share(void* data) {
    Team& team = *static_cast<Team*>(data);
    int64_t shares = std::min<int64_t>(team.openmp->team_size(), team.useful_threads);
    int64_t share = team.openmp->thread_number();
    if (share < shares) team.run(team.tasks * share / shares, team.tasks * (share + 1) / shares);
  }

  Function function;
  void* const* buffers;
  const int64_t* numbers;
  int64_t tasks;
  int64_t useful_threads;
  const OpenMp* openmp = nullptr;
  std::atomic<int> fault = 0;
};

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(const fusion::Program& program)
      : variants_([program](std::span<const int64_t> parameters) { return codegen::emit_cpu(program, parameters); },
                  [name = codegen::kernel_name(program)](const codegen::CpuSource& source) {
                    return load_cpu_function(source.prelude + source.kernel, name);
                  }),
        faults_(program.faults) {}

  void launch(void* const* buffers, std::span<const int64_t> parameters, const LaunchContext& context) override {
    thread_local Numbers passed;
    passed.clear();
    auto [variant, tasks] = variants_.prepare(parameters, passed);
    Team team{reinterpret_cast<Team::Function>(variant.function), buffers, passed.data(), tasks,
              std::min(tasks, evaluate(variant.source.work, parameters) / kMinWorkPerThread)};
    if (context.threads > 1 && team.useful_threads > 1) team.openmp = usable_openmp();
    if (team.openmp != nullptr) {
      // The whole team is woken even if some of it idles: GNU OpenMP ends the threads that a smaller team leaves out.
      team.openmp->parallel(Team::run_share, &team, context.threads, 0);
    } else {
      team.run(0, tasks);
    }
    if (team.fault == 0) return;
    const auto& [exception, size] = faults_[team.fault - 1];
    throw KernelFault(exception, cat("index out of range for a dimension of size ", evaluate(size, parameters)));
  }

  const std::string& prepare(std::span<const int64_t> parameters) override {
    Numbers unused;
    return variants_.prepare(parameters, unused).variant.source.kernel;
  }

 private:
  Variants<codegen::CpuSource> variants_;
  std::vector<fusion::Fault> faults_;
};

}  // namespace

std::shared_ptr<Backend> make_cpu_backend(const fusion::Program& program) {
  return std::make_shared<CpuBackend>(program);
}

void* cpu_zeros() {
  alignas(64) static std::array<int64_t, codegen::kMaxCpuLanes> zeros{};
  return zeros.data();
}

}  // namespace fulmen::kernels
