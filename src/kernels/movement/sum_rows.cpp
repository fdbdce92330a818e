#include "codegen/cuda/lanes.h"
#include "kernels/cuda_writer.h"
#include "kernels/movement/embedding_gradients.h"

namespace fulmen::kernels {
namespace {

constexpr int64_t kWarps = 4;
constexpr int64_t kVectorsOfThread = 2;

struct SumRows final : CudaInstance {
  Window summands, order, bounds, chunk_sums, addend, sums;

  void fields(Fields& f) override { f(summands, order, bounds, chunk_sums, addend, sums); }

  void write(CudaWriter& out) const override {
    const Expr& rows = sums.sizes[0];
    int64_t width = summands.sizes[1].value();
    int64_t slabs = divide_up(width * item_size(summands.dtype), 32 * kVectorsOfThread * codegen::kVectorBytes);
    bool sums_chunks = !chunk_sums.is_stored();

    out.include("kernels/movement/cuda_sum_rows.inc");
    out.source.tasks = divide_up(rows * slabs, kWarps);
    out.begin(sums_chunks ? "fulmen_sum_chunks" : "fulmen_sum_rows", kWarps * 32);
    out.line("fm_await_inputs();");
    out.line("const i64 task = (i64)blockIdx.x * ", kWarps, " + threadIdx.x / 32, row = task / ", slabs, ";");
    out.line("if (row >= ", out.number(rows), ") return;");
    bool is_aligned = out.use_alignment(summands) && (!addend.is_stored() || out.use_alignment(addend));
    out.line("fm_row_sum<", element_type(summands.dtype), ", ", width, ", ", kVectorsOfThread, ", ", kLookupsOfChunk,
             ", ", int{is_aligned}, "> sum{", out.pointer(summands), ", ", out.pointer(order), ", (i32)(task % ", slabs,
             ")};");
    std::string more = sums_chunks ? "" : cat(out.pointer(chunk_sums), ", ", out.pointer(addend), ", ");
    out.line("sum.", sums_chunks ? "of_chunk" : "of_row", "(row, ", out.pointer(bounds), ", ", more, out.pointer(sums),
             ");");
    out.finish();
  }
};

Launch summing(const Site& site) {
  const Op& op = site.op();
  Launch launch = join_launches({&site.launch()});
  auto kernel = std::make_shared<SumRows>();
  size_t argument = 0;
  for (Window* window : {&kernel->summands, &kernel->order, &kernel->bounds, &kernel->chunk_sums, &kernel->addend})
    *window = window_of(launch, site.graph, op.args[argument++].tensor_or_none());
  kernel->sums = window_of(launch, site.graph, op.result());
  launch.program.kept = op.result().size(0);
  launch.instance = kernel;
  return launch;
}

struct SumRowsTemplate final : Template {
  SumRowsTemplate() : Template("sum_rows", kKernel) {}

  bool handles(const Op& op) const override { return op.is(kSumChunks) || op.is(kSumRows); }

  Answer propose(const Site& site) const override {
    return Candidates{{.time = site.kernel_time(), .build = [&site] { return summing(site); }}};
  }
};

}  // namespace

const Template& sum_rows_template() {
  static const SumRowsTemplate kTemplate;
  return kTemplate;
}

}  // namespace fulmen::kernels
