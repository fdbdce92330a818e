// Matmuls of a few rows on the CPU, compiled for their sizes: tiny ones, and those whose weight is packed.
#include "kernels/cpu_writer.h"
#include "kernels/matmul/group.h"
#include "ops/matmul.h"

namespace fulmen::kernels {
namespace {

constexpr int64_t kTaskColumns = 8;

// It keeps nothing in the caches on purpose, so it gains only while the library's time goes into being called.
constexpr double kMostDenseMultiplications = 1 << 18;

// It decodes the weight again for every few rows.
constexpr int64_t kMostPackedM = 64;

// Each gains microseconds, and each set of sizes takes a tenth of a second to compile.
constexpr size_t kLeastAlike = 8;

struct SmallCpuMatmul final : MatmulInstance<CpuInstance> {
  void write(CpuWriter& out) const override {
    const auto& [b, bias, result, scales, factor] = matmuls[0];
    const Expr& k = a.sizes[1];
    out.include("kernels/matmul/cpu_small.inc");
    out.source.name = name("small");
    out.source.tasks = divide_up(result.sizes[1], kTaskColumns);
    out.source.work = product(result.sizes) * k;
    std::string weight = packing ? out.packed_matrix(packing, k.value(), b, scales, factor)
                                 : cat("fm_dense<", k, ">{", out.pointer(b), ", ", out.number(b.strides[0]), "}");
    out.line("fm_multiply<", result.sizes[0], ", ", result.sizes[1], ", ", k, ">(", weight, ", ", out.pointer(a), ", {",
             out.pointer(bias), ", ", out.number(bias.strides[0]), ", ", out.number(bias.strides[1]), "}, ",
             out.pointer(result), ", begin * ", kTaskColumns, ", end * ", kTaskColumns, ");");
  }
};

std::optional<Refusal> refusal(const Operands& matmul) {
  if (matmul.dtype() != DType::kF32) return Refusal{"the dtype is not float32"};
  if (!is_fixed_side(matmul.m()) || !is_fixed_side(matmul.n()) || !is_fixed_side(matmul.k()))
    return Refusal{"a size is symbolic, 0 or huge"};
  if (!is_contiguous(matmul.a.view->value.type())) return Refusal{"the input is not contiguous"};
  if (!is_k_major(matmul.b)) return Refusal{"the weight is not contiguous along K"};
  return std::nullopt;
}

bool has_common_sizes(const Site& site, const Operands& matmul) {
  size_t alike = 0;
  for (const OpRef& op : site.trace.ops) {
    if (!op->is(ops::kMatmul) || op->result().numel() != site.op().result().numel()) continue;
    std::variant<Refusal, Operands> found = find_operands(site.graph, *op, 0);
    const auto* other = std::get_if<Operands>(&found);
    if (other != nullptr && other->b.sizes == matmul.b.sizes && !refusal(*other) && ++alike == kLeastAlike) return true;
  }
  return false;
}

// Where it could run, but does not pay.
std::optional<Refusal> reluctance(const Site& site, const Operands& matmul) {
  if (matmul.packing)
    return matmul.m().value() > kMostPackedM ? std::optional(Refusal{"unpacking pays for so many rows"}) : std::nullopt;
  if (matmul.sizes().multiplications() > kMostDenseMultiplications) return Refusal{"the matmul is not tiny"};
  if (!has_common_sizes(site, matmul)) return Refusal{"too few matmuls have these sizes to repay compiling a kernel"};
  return std::nullopt;
}

struct SmallCpuMatmulTemplate final : MatmulTemplate {
  SmallCpuMatmulTemplate() : MatmulTemplate("small_cpu_matmul", kKernel, Device::kCpu) {}

  Answer propose_for(const Site& site, const Operands& matmul) const override {
    if (!site.is_inference) return Refusal{"it is only for inference"};
    if (std::optional<Refusal> refused = refusal(matmul)) return *refused;
    if (std::optional<Refusal> refused = site.is_forced ? std::nullopt : reluctance(site, matmul)) return *refused;
    MatmulGroup group(site, matmul);
    return Candidates{{.time = site.kernel_time(2 * matmul.sizes().multiplications()),
                       .build = [group] { return group.join(std::make_shared<SmallCpuMatmul>()); }}};
  }
};

}  // namespace

const Template& small_cpu_matmul_template() {
  static const SmallCpuMatmulTemplate kTemplate;
  return kTemplate;
}

}  // namespace fulmen::kernels
