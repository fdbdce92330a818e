// `topk` of a few elements from short rows, as in the router of a mixture of experts.
#include <algorithm>

#include "kernels/cuda_writer.h"
#include "kernels/template.h"

namespace fulmen::kernels {
namespace {

constexpr int64_t kWarpThreads = 32;
constexpr int64_t kRowsOfBlock = 4;
constexpr int64_t kLongestRow = 1024;

struct TopK final : CudaInstance {
  Window x, values, indices;
  Expr rows;
  int64_t length = 0, count = 0;
  bool is_largest = true, is_sorted = true;

  void fields(Fields& f) override { f(x, values, indices, rows, length, count, is_largest, is_sorted); }

  void write(CudaWriter& out) const override {
    out.include("kernels/selection/cuda_top_k.inc");
    out.source.tasks = divide_up(rows, kRowsOfBlock);
    out.begin("fulmen_top_k", kRowsOfBlock * kWarpThreads);
    out.line("__shared__ i32 chosen[", kRowsOfBlock, "][32];");
    out.line("const i64 row = (i64)blockIdx.x * ", kRowsOfBlock, " + threadIdx.x / 32;");
    out.line("fm_await_inputs();");
    out.line("if (row >= ", out.number(rows), ") return;");
    out.line("fm_top_k<", element_type(x.dtype), ", ", length, ", ", count, ", ", int{is_largest}, ", ", int{is_sorted},
             ">::run(", out.pointer(x), " + row * ", length, ", ", out.pointer(values), " + row * ", count, ", ",
             out.pointer(indices), " + row * ", count, ", chosen[threadIdx.x / 32]);");
    out.finish();
  }
};

Launch build(const Site& site) {
  const Op& op = site.op();
  const Value& x = op.args[0].tensor();
  Launch launch = join_launches({&site.launch()});
  auto kernel = std::make_shared<TopK>();
  kernel->x = window_of(launch, site.graph, x);
  kernel->values = window_of(launch, site.graph, op.results[0]);
  kernel->indices = window_of(launch, site.graph, op.results[1]);
  kernel->rows = launch.program.kept = product({x.sizes().begin(), x.sizes().end() - 1});
  kernel->length = x.size(-1).value();
  kernel->count = op.result().size(-1).value();
  kernel->is_largest = op.args.get(3, true) == Arg(true);
  kernel->is_sorted = op.args.get(4, true) == Arg(true);
  launch.instance = kernel;
  return launch;
}

bool is_between(const Expr& size, int64_t least, int64_t most) {
  return size.is_constant() && size.value() >= least && size.value() <= most;
}

struct TopKTemplate final : Template {
  TopKTemplate() : Template("top_k", kKernel) {}

  bool handles(const Op& op) const override {
    return op.info->target == "aten::topk" && op.results.size() == 2 && op.result().device().is_cuda();
  }

  Answer propose(const Site& site) const override {
    const Op& op = site.op();
    const Value& x = op.args[0].tensor();
    if (!site.target.gpu.has_mma) return Refusal{"the GPU cannot reduce within a warp"};
    if (!is_half(x.dtype()) && x.dtype() != DType::kF32) return Refusal{"it takes only float32 and the half types"};
    Arg dim = op.args.get(2, -1);
    auto is_dense = [](const Value& tensor) { return is_contiguous(tensor.type()); };
    if (x.rank() == 0 || (dim != Arg(-1) && dim != Arg(x.rank() - 1)) || !is_dense(x) ||
        !std::ranges::all_of(op.results, is_dense))
      return Refusal{"its rows are not contiguous"};
    if (!is_between(x.size(-1), 1, kLongestRow) ||
        !is_between(op.result().size(-1), 1, std::min(kWarpThreads, x.size(-1).estimate())))
      return Refusal{cat("it takes up to ", kWarpThreads, " of up to ", kLongestRow, " elements")};
    return Candidates{{.time = site.kernel_time(), .build = [&site] { return build(site); }}};
  }
};

}  // namespace

const Template& top_k_template() {
  static const TopKTemplate kTemplate;
  return kTemplate;
}

}  // namespace fulmen::kernels
