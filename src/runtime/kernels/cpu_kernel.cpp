#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <optional>

#include "codegen/cpu/emit.h"
#include "runtime/kernels/backends.h"
#include "runtime/kernels/cpu_compiler.h"

namespace fulmen::kernels {
namespace {

// Less work than this takes about as long as waking a thread.
constexpr int64_t kMinWorkPerThread = 1 << 16;

// The OpenMP runtime that PyTorch has loaded. Its threads are already running, and others would fight them for cores.
struct OpenMp {
  void (*parallel)(void (*body)(void*), void* data, unsigned threads, unsigned flags);
  int (*thread_number)();
  int (*team_size)();
};

std::optional<OpenMp> find_openmp() {
  for (void* scope : {dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD), static_cast<void*>(RTLD_DEFAULT)}) {
    OpenMp found{reinterpret_cast<decltype(OpenMp::parallel)>(dlsym(scope, "GOMP_parallel")),
                 reinterpret_cast<int (*)()>(dlsym(scope, "omp_get_thread_num")),
                 reinterpret_cast<int (*)()>(dlsym(scope, "omp_get_num_threads"))};
    if (found.parallel != nullptr && found.thread_number != nullptr && found.team_size != nullptr) return found;
  }
  return std::nullopt;
}

class CpuKernel final : public Kernel {
 public:
  CpuKernel(codegen::CpuSource source, std::vector<fusion::Fault> faults)
      : function_(reinterpret_cast<Function>(load_cpu_function(source.prelude + source.kernel))),
        tasks_(source.tasks),
        useful_threads_(std::min(source.tasks, source.work / kMinWorkPerThread)),
        openmp_(find_openmp()),
        source_(std::move(source.kernel)),
        faults_(std::move(faults)) {}

  void launch(void* const* buffers, const LaunchContext& context) const override {
    int fault = 0;
    if (context.threads > 1 && useful_threads_ > 1 && openmp_) {
      // The whole team is woken even if some of it idles: GNU OpenMP ends the threads that a smaller team leaves out.
      Team team{*this, *openmp_, buffers};
      openmp_->parallel(run_share, &team, context.threads, 0);
      fault = team.fault;
    } else {
      fault = function_(buffers, 0, tasks_);
    }
    if (fault == 0) return;
    const auto& [exception, size] = faults_[fault - 1];
    throw KernelFault(exception, cat("index out of range for a dimension of size ", size));
  }

  const std::string& source() const override { return source_; }

 private:
  using Function = int (*)(void* const* buffers, int64_t begin, int64_t end);

  struct Team {
    const CpuKernel& kernel;
    const OpenMp& openmp;
    void* const* buffers;
    std::atomic<int> fault = 0;
  };

  static void run_share(void* data) {
    Team& team = *static_cast<Team*>(data);
    const CpuKernel& kernel = team.kernel;
    int64_t shares = std::min<int64_t>(team.openmp.team_size(), kernel.useful_threads_);
    int64_t share = team.openmp.thread_number();
    if (share >= shares) return;
    int fault = kernel.function_(team.buffers, kernel.tasks_ * share / shares, kernel.tasks_ * (share + 1) / shares);
    if (fault != 0) team.fault = fault;
  }

  Function function_;
  int64_t tasks_;
  int64_t useful_threads_;
  std::optional<OpenMp> openmp_;
  std::string source_;
  std::vector<fusion::Fault> faults_;
};

}  // namespace

std::shared_ptr<const Kernel> make_cpu_kernel(const fusion::Program& program) {
  return std::make_shared<CpuKernel>(codegen::emit_cpu(program), program.faults);
}

}  // namespace fulmen::kernels
