// Decodes a whole packed weight, for a product that does not decode as it goes.
#include "ops/precision/unpack.h"

#include "codegen/scalar.h"
#include "kernels/cpu_writer.h"
#include "kernels/cuda_writer.h"
#include "kernels/template.h"

namespace fulmen::kernels {
namespace {

constexpr int64_t kThreads = 256;
constexpr int64_t kElementsOfThread = 32;

template <class Base>
struct Unpack : Base {
  Window codes, scales, factor, result;
  Packing packing;

  void fields(Fields& f) override { f(codes, scales, factor, result, packing); }
};

struct CudaUnpack final : Unpack<CudaInstance> {
  void write(CudaWriter& out) const override {
    int64_t rows = result.sizes[0].value();
    int64_t depth = result.sizes[1].value();
    out.include("kernels/quantized/cuda_unpack.inc");
    out.source.tasks = divide_up(rows * divide_up(depth, kPackingUnit) * kPackingUnit, kThreads * kElementsOfThread);
    out.begin("fulmen_unpack", kThreads);
    out.line("fm_await_inputs();");
    out.line("fm_unpack<", element_type(result.dtype), ", ", packing_type(packing, depth), ", ", rows, ", ", kThreads,
             ", ", kElementsOfThread, ", ", int{out.use_alignment_of_codes(codes)}, ">(", out.pointer(codes), ", ",
             out.pointer(scales), ", ", out.pointer(factor), ", ", out.pointer(result), ");");
    out.finish();
  }
};

struct CpuUnpack final : Unpack<CpuInstance> {
  void write(CpuWriter& out) const override {
    out.include("kernels/quantized/cpu_unpack.inc");
    out.source.name = "fulmen_unpack";
    out.source.tasks = result.sizes[0];
    out.source.work = product(result.sizes);
    std::string narrow = is_half(result.dtype) ? cat("fm_round_", short_name(result.dtype), "(x)") : "x";
    out.line("fm_unpack(", out.packed_matrix(packing, result.sizes[1].value(), codes, scales, factor), ", ",
             out.pointer(result), ", begin, end, [](float x) { return ", codegen::to_memory(result.dtype, narrow),
             "; });");
  }
};

template <class Kernel>
Launch unpacking(const Site& site) {
  ops::PackedMatrix matrix(site.op().args);
  Launch launch = join_launches({&site.launch()});
  auto kernel = std::make_shared<Kernel>();
  kernel->codes = window_of(launch, site.graph, matrix.codes);
  kernel->scales = window_of(launch, site.graph, matrix.scales);
  kernel->factor = window_of(launch, site.graph, matrix.factor);
  kernel->result = window_of(launch, site.graph, site.op().result());
  kernel->packing = matrix.packing;
  launch.instance = kernel;
  return launch;
}

struct UnpackTemplate final : Template {
  UnpackTemplate() : Template("unpack", kKernel) {}

  bool handles(const Op& op) const override { return op.is(ops::kUnpack); }

  Answer propose(const Site& site) const override {
    auto* build = site.op().result().device().is_cuda() ? unpacking<CudaUnpack> : unpacking<CpuUnpack>;
    return Candidates{{.time = site.kernel_time(), .build = [&site, build] { return build(site); }}};
  }
};

}  // namespace

const Template& unpack_template() {
  static const UnpackTemplate kTemplate;
  return kTemplate;
}

}  // namespace fulmen::kernels
