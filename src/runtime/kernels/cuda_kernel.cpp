#include <array>
#include <mutex>

#include "codegen/cuda/emit.h"
#include "runtime/kernels/backends.h"
#include "runtime/kernels/cuda_driver.h"
#include "runtime/kernels/nvrtc.h"

namespace fulmen::kernels {
namespace {

// The keys with which cuLaunchKernel takes all parameters as one block of memory.
constexpr uintptr_t kParameterBlock = 1;
constexpr uintptr_t kParameterBlockSize = 2;

class CudaKernel final : public Kernel {
 public:
  CudaKernel(const CudaDriver& driver, fusion::Program program)
      : driver_(driver),
        program_(std::move(program)),
        context_(driver.primary_context(program_.device.index)),
        aligned_(build(true)) {}

  void launch(void* const* buffers, const LaunchContext& context) const override {
    const Variant& variant = is_aligned(buffers) ? aligned_ : unaligned();
    size_t size = program_.buffers.size() * sizeof(void*);
    // NOLINTBEGIN(performance-no-int-to-ptr)
    std::array<void*, 5> parameters = {reinterpret_cast<void*>(kParameterBlock), const_cast<void**>(buffers),
                                       reinterpret_cast<void*>(kParameterBlockSize), &size, nullptr};
    // NOLINTEND(performance-no-int-to-ptr)
    ContextScope scope(driver_, context_);
    driver_.check(driver_.launch(variant.function, variant.source.blocks, 1, 1, variant.source.threads, 1, 1, 0,
                                 context.stream, nullptr, parameters.data()),
                  "launching a kernel");
  }

  const std::string& source() const override { return aligned_.source.kernel; }

 private:
  struct Variant {
    codegen::CudaSource source;
    CudaDriver::Function function = nullptr;
  };

  // The module stays loaded, since a CUDA graph may hold on to its function.
  Variant build(bool has_aligned_arguments) const {
    Variant variant{codegen::emit_cuda(program_, has_aligned_arguments)};
    std::string arch = cat("sm_", driver_.architecture(program_.device.index));
    std::string cubin = compile_cubin(variant.source.prelude + variant.source.kernel, arch);
    ContextScope scope(driver_, context_);
    CudaDriver::Module module = nullptr;
    driver_.check(driver_.load_module(&module, cubin.data()), "loading a kernel");
    driver_.check(driver_.module_function(&variant.function, module, variant.source.name.c_str()), "loading a kernel");
    return variant;
  }

  bool is_aligned(void* const* buffers) const {
    uintptr_t excess = 0;
    for (int alignment : aligned_.source.alignments)
      excess |= reinterpret_cast<uintptr_t>(*buffers++) & (alignment - 1);
    return excess == 0;
  }

  const Variant& unaligned() const {
    std::scoped_lock lock(mutex_);
    if (unaligned_.function == nullptr) unaligned_ = build(false);
    return unaligned_;
  }

  const CudaDriver& driver_;
  fusion::Program program_;
  CudaDriver::Context context_;
  Variant aligned_;
  mutable std::mutex mutex_;
  mutable Variant unaligned_;
};

}  // namespace

std::shared_ptr<const Kernel> make_cuda_kernel(const fusion::Program& program) {
  const CudaDriver* driver = cuda_driver();
  if (driver == nullptr) throw std::runtime_error("the CUDA driver was not found");
  return std::make_shared<CudaKernel>(*driver, program);
}

}  // namespace fulmen::kernels
