#include "kernels/matmul/short_matmul.h"
#include "kernels/matmul/warpgroup_tiling.h"

namespace fulmen::kernels {
namespace {

constexpr int64_t kThreads = 512;

class WarpgroupWriter : ProductWriter {
 public:
  WarpgroupWriter(const Products& kernel, CudaWriter& out)
      : ProductWriter(kernel, out),
        rows_(input_.sizes[0]),
        column_tiles_(count_tiles(kWarpgroupColumns)),
        tiling_(choose_tiling(rows_, column_tiles_, depth_, kernel_.packing, out.source.sizes)) {}

  void write() {
    begin("warpgroup_", kThreads);
    codegen::CudaSource& source = out_.source;
    out_.include(kernel_.packing ? "kernels/matmul/cuda_warpgroup_packed.inc"
                                 : "kernels/matmul/cuda_warpgroup.inc");
    source.tasks = divide_up(rows_, tiling_.rows) * (column_tiles_ * tiling_.splits);
    source.shared_bytes = tiling_.shared_bytes;
    source.is_for_one_architecture = true;
    out_.line("const i64 rows = ", out_.number(rows_), ";");
    out_.line("const fm_warpgroup_product<E, ", tiling_.rows, ", ", depth_, ", ", tiling_.splits, ", ", tiling_.stages,
              "> product(rows, ", column_tiles_, ");");
    choose_operands("product.column_tile", kWarpgroupColumns);
    declare_tiles();
    out_.line("product.prefetch(weight);");
    out_.line("fm_await_inputs();");
    out_.line("const i32 column = tile * fm_tile_columns + product.own_column();");
    out_.line("float biases[4];");
    out_.line(
        "for (i32 lane = 0; lane < 4; ++lane) biases[lane] = operands[0].bias_at(0, min(column + lane, columns - 1));");
    out_.line("product.multiply(input, weight);");
    write_results();
    out_.finish(tiling_.splits, /*resident_blocks=*/1);
  }

 private:
  void declare_tiles() {
    out_.line("fm_copied_tiles<E, ", tiling_.rows, ", ", tiling_.stages, ", ", int{out_.use_alignment(input_)},
              "> input(0, ", out_.pointer(input_), ", ", out_.number(input_.strides[0]), ", product.first_row, rows);");
    out_.line(kernel_.packing ? "fm_decoded_tiles<E, P, " : "fm_copied_tiles<E, fm_tile_columns, ", tiling_.stages,
              ", ", int{use_alignment_of_weights()}, "> weight(input.kBytes, ",
              kernel_.packing ? "operands[0]" : "operands[0].weight, operands[0].stride",
              ", (i64)tile * fm_tile_columns, columns);");
  }

  void write_results() {
    bool has_whole_vectors = true;
    for (int product = 0; product < count_; ++product) has_whole_vectors &= columns(product) % 4 == 0;
    bool is_stored = result(0).buffer != kNone;
    out_.open("product.for_each_row(rows, [&](i64 row, const float* totals)");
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
    write_epilogue();
    out_.close();
    if (is_stored && has_whole_vectors)
      out_.line("*(decltype(results)*)(operands[0].result + row * columns + column) = results;");
    out_.close();
    out_.line(");");
  }

  const Expr& rows_;
  int64_t column_tiles_;
  WarpgroupTiling tiling_;
};

}  // namespace

void WarpgroupProducts::write(CudaWriter& out) const { WarpgroupWriter(*this, out).write(); }

}  // namespace fulmen::kernels
