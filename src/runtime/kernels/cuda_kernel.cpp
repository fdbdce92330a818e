#include <cstring>

#include "codegen/cuda/emit.h"
#include "runtime/kernels/backends.h"
#include "runtime/kernels/cuda_driver.h"
#include "runtime/kernels/nvrtc.h"
#include "runtime/kernels/tensor_map.h"
#include "runtime/kernels/variants.h"

namespace fulmen::kernels {
namespace {

// The launch attribute that lets a kernel start before the one ahead of it in the stream has finished.
constexpr int kProgrammaticSerialization = 6;

// The attribute of a function that lets it have more than 48 KiB.
constexpr int kMaxDynamicSharedBytes = 8;

constexpr int64_t kMaxBlocks = INT32_MAX;

using CudaVariants = Variants<codegen::CudaSource>;

bool is_aligned(const codegen::CudaSource& source, void* const* buffers) {
  uintptr_t excess = 0;
  for (int alignment : source.alignments) excess |= reinterpret_cast<uintptr_t>(*buffers++) & (alignment - 1);
  return excess == 0;
}

class CudaBackend final : public Backend {
 public:
  CudaBackend(const CudaDriver& driver, fusion::Fusion fusion)
      : driver_(driver),
        fusion_(std::move(fusion)),
        context_(driver.primary_context(fusion_.program.device.index)),
        aligned_(variants(true)),
        unaligned_(variants(false)) {}

  void launch(void* const* buffers, std::span<const int64_t> parameters, const LaunchContext& context) override {
    thread_local Numbers block;
    size_t count = fusion_.program.buffers.size();
    block.resize(count);
    std::memcpy(block.data(), buffers, count * sizeof(void*));
    CudaVariants::Launch usual = aligned_.prepare(parameters, block);
    if (is_aligned(usual.variant.source, buffers)) return start(usual, block, parameters, context);
    block.resize(count);
    start(unaligned_.prepare(parameters, block), block, parameters, context);
  }

  const std::string& prepare(std::span<const int64_t> parameters) override {
    Numbers unused;
    return aligned_.prepare(parameters, unused).variant.source.kernel;
  }

 private:
  CudaVariants variants(bool has_aligned_arguments) const {
    return {[=, this](std::span<const int64_t> parameters) {
              return fusion::emit_cuda(fusion_, parameters, has_aligned_arguments);
            },
            [this](const codegen::CudaSource& source) { return load(source); }};
  }

  // The module stays loaded, since a CUDA graph may hold on to its function.
  CudaDriver::Function load(const codegen::CudaSource& source) const {
    std::string cubin = compile_cubin(source.prelude + source.kernel,
                                      source.target(driver_.architecture(fusion_.program.device.index)));
    ContextScope scope(driver_, context_);
    CudaDriver::Module module = nullptr;
    CudaDriver::Function function = nullptr;
    driver_.check(driver_.load_module(&module, cubin.data()), "loading a kernel");
    driver_.check(driver_.module_function(&function, module, source.name.c_str()), "loading a kernel");
    if (source.shared_bytes > 0) {
      driver_.check(
          driver_.set_function_attribute(function, kMaxDynamicSharedBytes, static_cast<int>(source.shared_bytes)),
          "loading a kernel");
    }
    return function;
  }

  void start(const CudaVariants::Launch& launch, Numbers& block, std::span<const int64_t> parameters,
             const LaunchContext& context) const {
    const codegen::CudaSource& source = launch.variant.source;
    int64_t blocks = std::min(launch.tasks, source.most_blocks);
    if (blocks > kMaxBlocks) throw std::runtime_error("a kernel has more rows than a GPU can launch blocks");
    if (blocks == 0) return;
    ContextScope scope(driver_, context_);
    thread_local std::vector<EncodedMap> maps;
    thread_local std::vector<void*> arguments;
    maps.clear();
    arguments.clear();
    for (const codegen::TensorMap& map : source.tensor_maps)
      maps.push_back(encode(driver_, map, block[map.buffer], parameters));
    for (int64_t& word : block) arguments.push_back(&word);
    for (EncodedMap& map : maps) arguments.push_back(&map);
    if (source.starts_early && driver_.launch_configured != nullptr) {
      CudaDriver::LaunchAttribute early{.kind = kProgrammaticSerialization, .value = {1}};
      CudaDriver::LaunchConfiguration configuration{.grid = {static_cast<unsigned>(blocks), 1, 1},
                                                    .block = {static_cast<unsigned>(source.threads), 1, 1},
                                                    .shared_bytes = static_cast<unsigned>(source.shared_bytes),
                                                    .stream = context.stream,
                                                    .attributes = &early,
                                                    .attribute_count = 1};
      return driver_.check(
          driver_.launch_configured(&configuration, launch.variant.function, arguments.data(), nullptr),
          "launching a kernel");
    }
    driver_.check(driver_.launch(launch.variant.function, blocks, 1, 1, source.threads, 1, 1, source.shared_bytes,
                                 context.stream, arguments.data(), nullptr),
                  "launching a kernel");
  }

  const CudaDriver& driver_;
  fusion::Fusion fusion_;
  CudaDriver::Context context_;
  CudaVariants aligned_, unaligned_;
};

}  // namespace

std::shared_ptr<Backend> make_cuda_backend(const fusion::Fusion& fusion) {
  const CudaDriver* driver = cuda_driver();
  if (driver == nullptr) throw std::runtime_error("the CUDA driver was not found");
  return std::make_shared<CudaBackend>(*driver, fusion);
}

}  // namespace fulmen::kernels
