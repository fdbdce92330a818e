#include "kernels/cuda_writer.h"

#include <algorithm>
#include <sstream>
#include <utility>

#include "codegen/cuda/lanes.h"
#include "codegen/formats.h"
#include "codegen/scalar.h"
#include "codegen/writer.h"
#include "symbolic/polynomial.h"

namespace fulmen::kernels {
namespace {

using namespace codegen;

constexpr int64_t kMaxPrefetchedBytes = 1 << 15;
constexpr int64_t kWarpThreads = 32;

std::string passed(int position) { return cat("number", position); }

struct HookLister final : Fields {
  explicit HookLister(std::vector<const Hook*>& hooks) : hooks(hooks) {}
  void on_hook(Hook& hook) override { hooks.push_back(&hook); }
  std::vector<const Hook*>& hooks;
};

CudaLayout lay_out(const Hook& hook, SizeClass& sizes, int64_t threads) {
  CudaLayout layout = lay_out_embedded(hook.program,
                                       hook.is_in_registers() ? loops::vectorize(hook.program, {.lanes = hook.lanes})
                                                              : vectorize_for_cuda(hook.program, sizes),
                                       hook.scope == Hook::kWarp ? kWarpThreads : threads);
  if (hook.scope == Hook::kBlock) layout.repeats = std::exchange(layout.blocks, 1).value();
  return layout;
}

}  // namespace

CudaSource CudaWriter::emit(const loops::Program& program, CudaInstance& instance, const Gpu& gpu,
                            std::span<const int64_t> parameters, bool has_aligned_arguments) {
  CudaSource source{{.sizes = SizeClass(parameters)}};
  CudaWriter out(program, instance, gpu, source, has_aligned_arguments);
  instance.write(out);
  return source;
}

CudaWriter::CudaWriter(const loops::Program& program, CudaInstance& instance, const Gpu& gpu, CudaSource& source,
                       bool has_aligned_arguments)
    : DeviceCode(source.prelude),
      source(source),
      gpu(gpu),
      program_(program),
      has_aligned_arguments_(has_aligned_arguments) {
  HookLister lister(hooks_);
  instance.fields(lister);
  include("codegen/preludes/cuda.inc");
  include("codegen/preludes/common.inc");
  if (std::ranges::any_of(hooks_, uses_formats, &Hook::program)) include("codegen/preludes/formats.inc");
  include("kernels/device/cuda_base.inc");
  source.alignments.assign(program.buffers.size(), 1);
  source.starts_early = gpu.has_dependent_launch;
}

void CudaWriter::begin(std::string name, int64_t threads) {
  source.name = std::move(name);
  source.threads = threads;
  std::vector<Expr> indices;
  for (const Hook* hook : hooks_) {
    const CudaLayout& layout = layouts_[hook] = lay_out(*hook, source.sizes, threads);
    std::ranges::copy(indices_of(hook->program, layout.schedule), std::back_inserter(indices));
  }
  source.indices = Indices(source.sizes.needs_wide_indices(indices));
}

void CudaWriter::finish(int64_t cluster_blocks, int64_t resident_blocks) {
  close();
  // No pointer is `__restrict__`, which would let loads move ahead of the wait.
  std::vector<std::string> parameters;
  for (const loops::Buffer& buffer : program_.buffers) {
    parameters.push_back(cat(buffer.is_result ? "" : "const ", memory_type(buffer.dtype), "* p", parameters.size()));
  }
  for (int position = 0; position < source.indices.count_passed(); ++position)
    parameters.push_back("i64 " + passed(position));
  for (size_t position = 0; position < source.tensor_maps.size(); ++position)
    parameters.push_back(cat("const __grid_constant__ fm_tensor_map map", position));
  source.kernel = cat("extern \"C\" __global__ void __launch_bounds__(", source.threads, ", ", resident_blocks, ")",
                      cluster_blocks > 1 ? cat(" __attribute__((cluster_dims(", cluster_blocks, ", 1, 1)))") : "", "\n",
                      source.name, "(", join(parameters), ") {\n");
  source.kernel += source.indices.definitions(passed) + text_;
}

void CudaWriter::write_hook(const Hook& hook, Surroundings surroundings) {
  if (hook.scope != Hook::kGrid) surroundings.block = hook.scope == Hook::kBlock ? "0" : "";
  for (int own = 0; own < std::ssize(hook.buffers); ++own) {
    bool is_handed = !hook.handed[own].empty();
    if (hook.is_in_registers() && is_handed) surroundings.held.insert(own);
    if (hook.scope == Hook::kBlock && !is_handed && hook.program.buffers[own].is_result)
      surroundings.stored_once.insert(own);
  }
  EmbeddedText text =
      write_embedded(hook.program, layouts_.at(&hook), surroundings, has_aligned_arguments_, source.indices);
  for (size_t own = 0; own < hook.buffers.size(); ++own) {
    int buffer = hook.buffers[own];
    bool is_handed = !hook.handed[own].empty();
    line("const auto b", own, " = ", is_handed ? hook.handed[own] : cat("p", buffer), ";");
    if (!is_handed) source.alignments[buffer] = std::max(source.alignments[buffer], text.alignments[own]);
  }
  std::istringstream statements(text.statements);
  for (std::string statement; std::getline(statements, statement);) line(statement.substr(2));
}

void CudaWriter::prefetch_arguments(const Hook& hook) {
  for (size_t own = 0; own < hook.buffers.size(); ++own) {
    const loops::Buffer& buffer = hook.program.buffers[own];
    int64_t bytes = buffer.span.value() * item_size(buffer.dtype);
    if (buffer.is_result || !hook.handed[own].empty() || bytes == 0 || bytes > kMaxPrefetchedBytes) continue;
    line("fm_prefetch_together<", source.threads, ", ", bytes, ">(p", hook.buffers[own], ");");
  }
}

std::string CudaWriter::number(const Expr& value) {
  return value.is_constant() ? cat(value, "LL") : source.indices.scalar_text(value);
}

std::string CudaWriter::argument(const Expr& value) { return "(i32)" + source.indices.passed_text(value); }

std::string CudaWriter::pointer(const Window& window) {
  if (!window.is_stored()) return "nullptr";
  return window.offset == 0 ? cat("p", window.buffer) : cat("(p", window.buffer, " + ", number(window.offset), ")");
}

std::string CudaWriter::tensor_map(TensorMap map) {
  source.tensor_maps.push_back(std::move(map));
  return cat("map", source.tensor_maps.size() - 1);
}

bool CudaWriter::use_alignment(const Window& window) {
  int64_t lanes = kVectorBytes / item_size(window.dtype);
  auto is_multiple = [&](const Expr& step) { return content(step) % lanes == 0; };
  bool is_aligned = has_aligned_arguments_ && is_multiple(window.offset) &&
                    std::ranges::count_if(window.strides, std::not_fn(is_multiple)) <= 1;
  if (is_aligned) source.alignments[window.buffer] = kVectorBytes;
  return is_aligned;
}

bool CudaWriter::use_alignment_of_codes(const Window& window) {
  return use_alignment({window.buffer, window.dtype, window.offset});
}

std::string element_type(DType dtype) { return cat("fm_", short_name(dtype)); }

}  // namespace fulmen::kernels
