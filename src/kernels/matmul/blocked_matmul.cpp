// Float32 matmuls of any size on the CPU, blocked for its caches.
#include <algorithm>

#include "kernels/cpu_writer.h"
#include "kernels/matmul/group.h"

namespace fulmen::kernels {
namespace {

// A task is a part of the result with up to these sizes.
constexpr int64_t kTaskRows = 192;
constexpr int64_t kTaskColumns = 32;
constexpr int64_t kScratchBytes = 288 << 10;

// Its tile is at least this wide, whatever N is.
constexpr double kTileColumns = 16;

constexpr double kShareOfTunedBlas = 0.95;
constexpr int kLeastMeasuredVectorBits = 256;

// Fewer save too little to be worth compiling for.
constexpr double kLeastMultiplications = 1 << 19;

Expr count_tasks(const Expr& m, const Expr& n) { return divide_up(m, kTaskRows) * divide_up(n, kTaskColumns); }

// The sizes and even the buffers' positions are passed, so that one source serves every matmul.
struct BlockedMatmul final : MatmulInstance<CpuInstance> {
  bool is_slow_to_compile() const override { return true; }
  bool has_one_source() const override { return true; }

  void write(CpuWriter& out) const override {
    Member matmul = matmuls[0];
    std::ranges::reverse(matmul.b.strides);
    const Shape& sizes = matmul.result.sizes;
    for (const Expr& size : {sizes[0], sizes[1], a.sizes[1]}) out.source.indices.pass(size);
    for (const Window& window : {a, matmul.b, matmul.bias, matmul.result}) out.pass(window, 2);
    out.source.name = name("blocked");
    out.source.tasks = count_tasks(sizes[0], sizes[1]);
    out.source.work = product(sizes) * a.sizes[1];
    out.source.scratch_bytes = kScratchBytes;
    out.source.prelude += cat("constexpr int kBlockRows = ", kTaskRows, ", kTaskColumns = ", kTaskColumns,
                              ", kScratchBytes = ", kScratchBytes, ";\n");
    out.include("kernels/matmul/cpu_blocked.inc");
    out.line("fm_multiply_tasks(buffers, numbers, scratch, begin, end);");
  }
};

struct BlockedMatmulTemplate final : MatmulTemplate {
  BlockedMatmulTemplate() : MatmulTemplate("blocked_matmul", kKernel, Device::kCpu) {}

  Answer propose_for(const Site& site, const Operands& matmul) const override {
    const Cpu& cpu = site.target.cpu;
    MatmulSizes sizes = matmul.sizes();
    if (sizes.dtype != DType::kF32 || matmul.packing) return Refusal{"the operands are not float32"};
    if (!site.is_forced && cpu.vector_bits < kLeastMeasuredVectorBits)
      return Refusal{"it has not been measured with such narrow vectors"};
    if (!site.is_forced && sizes.multiplications() < kLeastMultiplications)
      return Refusal{"the matmul is too short to repay compiling a kernel"};
    double busy_cores = std::clamp<double>(static_cast<double>(count_tasks(sizes.m, sizes.n).value()), 1, cpu.cores);
    double busy_columns = std::clamp<double>(static_cast<double>(sizes.n), 1, kTileColumns);
    double speed = kShareOfTunedBlas * busy_cores / cpu.cores * busy_columns / kTileColumns;
    MatmulGroup group(site, matmul);
    return Candidates{{.time = site.library_time(2 * sizes.multiplications()) / speed,
                       .build = [group] { return group.join(std::make_shared<BlockedMatmul>()); }}};
  }
};

}  // namespace

const Template& blocked_matmul_template() {
  static const BlockedMatmulTemplate kTemplate;
  return kTemplate;
}

}  // namespace fulmen::kernels
