#include <algorithm>

#include "kernels/cpu_writer.h"
#include "kernels/matmul/operands.h"

namespace fulmen::kernels {
namespace {

// Multiplications. Less saves too little to be worth compiling for.
constexpr double kLeastWork = 1 << 19;

// With fewer, most lanes of the vectors would idle.
constexpr int64_t kLeastColumns = 16;

// A task is a part of the result with up to these sizes.
constexpr int64_t kBlockRows = 192;
constexpr int64_t kTaskColumns = 32;
constexpr int64_t kScratchBytes = 288 << 10;

Expr blocked_tasks(const Expr& rows, const Expr& columns) {
  return divide_up(rows, kBlockRows) * divide_up(columns, kTaskColumns);
}

bool is_worthwhile(const Product& product, int threads) {
  int64_t rows = guess(product.input.sizes[0]);
  int64_t columns = guess(product.weight.sizes[0]);
  double work = static_cast<double>(rows) * static_cast<double>(guess(fulmen::product(product.weight.sizes)));
  return work >= kLeastWork && columns >= kLeastColumns && blocked_tasks(rows, columns).value() >= threads;
}

// The sizes and even the buffers' positions are passed, so that one source serves every product.
struct BlockedProduct final : CpuInstance {
  Window left, right, bias, result;

  void fields(Fields& f) override { f(left, right, bias, result); }
  bool is_slow_to_compile() const override { return true; }
  bool has_one_source() const override { return true; }

  void write(CpuWriter& out) const override {
    const Shape& sizes = result.sizes;
    for (const Expr& size : {sizes[0], sizes[1], left.sizes[1]}) out.source.indices.pass(size);
    for (const Window* window : {&left, &right, &bias, &result}) out.pass(*window, 2);
    out.source.name = "fulmen_blocked_product";
    out.source.tasks = blocked_tasks(sizes[0], sizes[1]);
    out.source.work = product(sizes) * left.sizes[1];
    out.source.scratch_bytes = kScratchBytes;
    out.source.prelude += cat("constexpr int kBlockRows = ", kBlockRows, ", kTaskColumns = ", kTaskColumns,
                              ", kScratchBytes = ", kScratchBytes, ";\n");
    out.include("kernels/matmul/cpu_blocked.inc");
    out.line("fm_multiply_tasks(buffers, numbers, scratch, begin, end);");
  }
};

Launch blocked_launch(const Site& site, const Product& product) {
  Launch launch = join_launches({&site.launch()});
  ProductWindows windows = windows_of(launch, site.graph, product, site.op().result());
  auto kernel = std::make_shared<BlockedProduct>();
  kernel->left = window_of(launch, site.graph, product.input);
  kernel->right = windows.weight;
  std::ranges::reverse(kernel->right.sizes);
  std::ranges::reverse(kernel->right.strides);
  kernel->bias = windows.bias;
  kernel->result = windows.result;
  launch.program.kept = site.op().result().numel();
  launch.instance = kernel;
  return launch;
}

struct BlockedTemplate final : Template {
  BlockedTemplate() : Template("blocked_matmul", kKernel) {}

  bool handles(const Op& op) const override { return !op.result().device().is_cuda() && is_product(op); }

  Answer propose(const Site& site) const override {
    const Cpu& cpu = site.target.cpu;
    if (!site.is_forced && (cpu.has_tuned_blas || cpu.vector_bits < 256))
      return Refusal{"the BLAS is as fast on this processor"};
    std::optional<Product> product = as_dense_product(site.graph, site.op(), site.position);
    if (!product || site.op().result().dtype() != DType::kF32) return Refusal{"it does not take these operands"};
    if (!site.is_forced && !is_worthwhile(*product, cpu.cores)) return Refusal{"it gains too little at these sizes"};
    return Candidates{
        {.time = site.kernel_time(), .build = [&site, product] { return blocked_launch(site, *product); }}};
  }
};

}  // namespace

const Template& blocked_matmul_template() {
  static const BlockedTemplate kTemplate;
  return kTemplate;
}

}  // namespace fulmen::kernels
