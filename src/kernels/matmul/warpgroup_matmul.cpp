// Matmuls of up to a few tiles of rows on `wgmma`, with split-K across a cluster. A packed weight is decoded on the
// way.
#include <algorithm>

#include "kernels/matmul/library.h"
#include "kernels/matmul/short_matmul.h"
#include "kernels/matmul/warpgroup_tiling.h"
#include "ops/matmul.h"

namespace fulmen::kernels {
namespace {

constexpr int64_t kThreads = 512;
constexpr int64_t kLargestClassOfM = 2048;

// With more, the library is so much faster that it pays for the unpacking.
constexpr int64_t kMostPackedM = 1024;

// An epilogue takes one element at a time, and nothing else runs meanwhile.
constexpr int64_t kMostEpilogueM = 128;

// The largest M of a call in its class.
int64_t classify(const Expr& m, codegen::SizeClass& sizes) {
  if (m.is_constant()) return m.value();
  int64_t most = 32;
  while (most < kLargestClassOfM && !sizes.at_most(m, most)) most *= 2;
  return most;
}

class Writer : ShortMatmulWriter {
 public:
  Writer(const MatmulKernel& kernel, CudaWriter& out)
      : ShortMatmulWriter(kernel, out), n_tiles_(count_tiles(kWarpgroupTileN)), tiling_(choose_tiling()) {}

  void write() {
    out_.include(kernel_.packing ? "kernels/matmul/cuda_warpgroup_packed.inc" : "kernels/matmul/cuda_warpgroup.inc");
    begin("warpgroup", kThreads);
    out_.source.tasks = divide_up(a_.sizes[0], tiling_.m) * (n_tiles_ * tiling_.split_k);
    out_.source.shared_bytes = tiling_.shared_bytes;
    out_.source.is_for_one_architecture = true;
    out_.line("const i64 rows = ", out_.number(a_.sizes[0]), ";");
    out_.line("const fm_warpgroup_matmul<E, ", tiling_.m, ", ", k_, ", ", tiling_.split_k, ", ", tiling_.stages,
              "> matmul(rows, ", n_tiles_, ");");
    choose_operands("matmul.column_tile", kWarpgroupTileN);
    declare_tiles();
    out_.line("matmul.prefetch(weight);");
    out_.line("fm_await_inputs();");
    out_.line("const i32 column = tile * fm_tile_columns + matmul.own_column();");
    out_.line("float biases[4];");
    out_.line(
        "for (i32 lane = 0; lane < 4; ++lane) biases[lane] = operands[0].bias_at(0, min(column + lane, columns - 1));");
    out_.line("matmul.multiply(input, weight);");
    write_results();
    out_.finish(tiling_.split_k, /*resident_blocks=*/1);
  }

 private:
  WarpgroupTiling choose_tiling() const {
    std::vector<WarpgroupTiling> all =
        warpgroup_tilings(classify(a_.sizes[0], out_.source.sizes), n_tiles_, k_, kernel_.packing, out_.gpu);
    return kernel_.tiling.empty() ? all[0] : *std::ranges::find(all, kernel_.tiling, &WarpgroupTiling::name);
  }

  void declare_tiles() {
    out_.line("fm_copied_tiles<E, ", tiling_.m, ", ", tiling_.stages, ", ", int{out_.use_alignment(a_)}, "> input(0, ",
              out_.pointer(a_), ", ", out_.number(a_.strides[0]), ", matmul.first_row, rows);");
    out_.line(kernel_.packing ? "fm_decoded_tiles<E, P, " : "fm_copied_tiles<E, fm_tile_columns, ", tiling_.stages,
              ", ", int{use_alignment_of_weights()}, "> weight(input.kBytes, ",
              kernel_.packing ? "operands[0]" : "operands[0].weight, operands[0].stride",
              ", (i64)tile * fm_tile_columns, columns);");
  }

  void write_results() {
    bool has_whole_vectors = true;
    for (int matmul = 0; matmul < count_; ++matmul) has_whole_vectors &= n(matmul) % 4 == 0;
    bool is_stored = result(0).is_stored();
    out_.open("matmul.for_each_row(rows, [&](i64 row, const float* totals)");
    out_.line("fm_vector<u16, 4, 8> results;");
    out_.line("#pragma unroll");
    out_.open("for (i32 lane = 0; lane < 4; ++lane)");
    out_.line("if (column", has_whole_vectors ? "" : " + lane", " >= columns) return;");
    out_.line("const ", out_.source.indices.type(), " i = row * columns + column + lane;");
    out_.line("const u16 result0 = E::narrow(totals[lane] + biases[lane]);");
    if (is_stored) {
      out_.line(has_whole_vectors ? "results.set(lane, result0);"
                                  : "operands[0].result[row * columns + column + lane] = result0;");
    }
    if (kernel_.epilogue) out_.write_hook(*kernel_.epilogue);
    out_.close();
    if (is_stored && has_whole_vectors)
      out_.line("*(decltype(results)*)(operands[0].result + row * columns + column) = results;");
    out_.close();
    out_.line(");");
  }

  int64_t n_tiles_;
  WarpgroupTiling tiling_;
};

struct WarpgroupMatmul final : ShortMatmul {
  void write(CudaWriter& out) const override { Writer(*this, out).write(); }
};

// Where it could run, but has not been measured to gain.
std::optional<Refusal> reluctance(const Operands& matmul) {
  const Expr& m = matmul.m();
  if (!matmul.packing) {
    if (matmul.n().value() % ops::kHalfAlignment == 0)
      return Refusal{"the Hopper matmul serves a dense weight with an aligned N"};
    if (m.is_constant() && has_warpgroup_estimate(matmul.sizes())) return std::nullopt;
    return Refusal{"it has not been measured around these sizes"};
  }
  if (m.is_constant() && m.value() <= kMmaRows) return Refusal{"most rows of its tile would be empty"};
  if (m.is_constant() && m.value() > kMostPackedM) return Refusal{"unpacking pays for so many rows"};
  return std::nullopt;
}

struct WarpgroupMatmulTemplate final : ShortMatmulTemplate {
  WarpgroupMatmulTemplate() : ShortMatmulTemplate("warpgroup_matmul") {}

  std::optional<Refusal> refusal(const Site& site, const Operands& matmul) const override {
    if (!site.target.gpu.has_wgmma || !site.target.gpu.has_clusters) return Refusal{"the GPU lacks wgmma or clusters"};
    if (!is_half(matmul.dtype())) return Refusal{"the dtype is not a half type"};
    if (matmul.m() == 0 || !is_fixed_side(matmul.n()) || !is_fixed_side(matmul.k()))
      return Refusal{"N or K is symbolic or huge, or a size is 0"};
    if (matmul.k().value() % kWarpgroupTileK != 0) return Refusal{cat("K is not a multiple of ", kWarpgroupTileK)};
    if (!is_k_major(matmul.a) || !is_k_major(matmul.b)) return Refusal{"an operand is not contiguous along K"};
    if (matmul.bias.strides[0] != 0) return Refusal{"the bias differs from row to row"};
    return site.is_forced ? std::nullopt : reluctance(matmul);
  }

  double time(const Operands& matmul, const Gpu& gpu) const override {
    return warpgroup_time(matmul.sizes(), matmul.packing, gpu);
  }

  void add_hooks(MatmulGroup& group, const Operands& first) const override {
    if (group.matmul_count() == 1 && first.m().is_constant() && first.m().value() <= kMostEpilogueM)
      group.add_epilogue();
  }

  std::shared_ptr<ShortMatmul> instance() const override { return std::make_shared<WarpgroupMatmul>(); }

  std::vector<std::string> tilings(const Operands& matmul, const Gpu& gpu) const override {
    std::vector<std::string> names;
    for (const WarpgroupTiling& tiling : warpgroup_tilings(1, 1, matmul.k().value(), matmul.packing, gpu))
      names.push_back(tiling.name());
    return names;
  }
};

}  // namespace

const Template& warpgroup_matmul_template() {
  static const WarpgroupMatmulTemplate kTemplate;
  return kTemplate;
}

}  // namespace fulmen::kernels
