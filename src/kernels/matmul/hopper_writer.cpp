#include "kernels/matmul/hopper_matmul.h"

#include <algorithm>
#include <array>

#include "kernels/cuda_writer.h"
#include "codegen/cuda/lanes.h"
#include "codegen/preludes.h"
#include "codegen/scalar.h"
#include "kernels/matmul/matmul_epilogue.h"
#include "kernels/matmul/products.h"

namespace fulmen::codegen {
namespace {

using fusion::kMatmulLanes;
using fusion::kNone;
using fusion::MatmulTiling;
using fusion::Window;

constexpr int64_t kThreads = 384;

// Symbolic rows are in classes that end at these, and each has the tiling that is best across it.
constexpr std::array<int64_t, 3> kMostRowsOfClass = {512, 2048, 8192};
constexpr int64_t kSamplesOfClass = 12;

MatmulTiling choose_tiling(const fusion::Program& program, SizeClass& sizes) {
  const Expr& rows = program.windows[fusion::kInputWindow].sizes[0];
  Range range = rows.range();
  if (!rows.is_constant()) {
    auto found = std::ranges::find_if(kMostRowsOfClass, [&](int64_t most) { return sizes.at_most(rows, most); });
    range.high = found != kMostRowsOfClass.end() ? *found : 4 * kMostRowsOfClass.back();
    range.low = range.high / 4;
  }
  std::vector samples(kSamplesOfClass, fusion::matmul_sizes(program, range.high));
  for (int64_t sample = 0; sample < kSamplesOfClass; ++sample)
    samples[sample].m -= (range.high - range.low) * sample / kSamplesOfClass;
  return fusion::choose_matmul_tiling(samples, program.multiprocessors).tiling;
}

class MatmulWriter {
 public:
  explicit MatmulWriter(CompoundWriter& writer)
      : out_(writer),
        program_(writer.program),
        a_(program_.windows[fusion::kInputWindow]),
        b_(program_.windows[fusion::weight_window(0)]),
        has_maps_(writer.use_alignment(a_) && writer.use_alignment(b_)),
        tiling_(choose_tiling(program_, writer.source.sizes)) {
    if (!has_maps_) tiling_.cluster_m = tiling_.cluster_n = 1;
  }

  void write() {
    describe_launch();
    out_.begin(kThreads, kMatmulLanes);
    out_.line("const fm_matmul<", element_type(a_.dtype), ", ", tiling_.m, ", ", tiling_.n, ", ",
              int{tiling_.is_ping_pong}, ", ", tiling_.cluster_m, ", ", tiling_.cluster_n, ", ", tiling_.stages(), ", ",
              int{is_k_major(a_)}, ", ", int{is_k_major(b_)}, "> matmul(", out_.number(a_.sizes[0]), ", ", b_.sizes[0],
              ", ", b_.sizes[1], ");");
    std::string a = operand(a_, tiling_.cluster_n);
    std::string b = operand(b_, tiling_.cluster_m);
    write_loads();
    write_finish();
    out_.line("matmul.run(", a, ", ", b, ", ", out_.pointer(program_.windows[fusion::bias_window(0)]),
              ", prefetch, load, finish);");
    out_.finish(tiling_.cluster_blocks(), /*resident_blocks=*/1);
  }

 private:
  void describe_launch() {
    CudaSource& source = out_.source;
    source.name = program_.parts.empty() ? "fulmen_matmul" : "fulmen_matmul_epilogue";
    source.prelude +=
        cat(preludes::cuda_tma(), preludes::cuda_wgmma(), preludes::cuda_tile_order(), preludes::cuda_matmul());
    int64_t cluster = tiling_.cluster_blocks();
    source.tasks = fusion::divide_up(a_.sizes[0], tiling_.m * tiling_.cluster_m) *
                   fusion::divide_up(b_.sizes[0], tiling_.n * tiling_.cluster_n) * cluster;
    source.most_blocks = program_.multiprocessors / cluster * cluster;
    source.shared_bytes = tiling_.shared_bytes();
    source.is_for_one_architecture = true;
  }

  // Each of the blocks that share an operand copies its part of a panel's lines.
  std::string operand(const Window& window, int64_t sharers) {
    const Expr& lines = window.sizes[is_k_major(window) ? 0 : 1];
    const Expr& length = window.sizes[is_k_major(window) ? 1 : 0];
    if (has_maps_)
      return out_.tensor_map(
          {window.buffer, window.offset, lines, length, line_stride(window), fusion::kPanelSide / sharers});
    return cat("fm_unaligned_matrix{", out_.pointer(window), ", (i32)", out_.number(lines), ", ", length, ", ",
               line_stride(window), "}");
  }

  // The vector of window 6 is the member `w6` of what is loaded.
  void write_loads() {
    std::string members;
    std::string prefetches;
    std::vector<std::string> loads;
    for (size_t position = 1 + fusion::kWindowsOfProduct; position < program_.windows.size(); ++position) {
      const Window& window = program_.windows[position];
      int64_t item = item_size(window.dtype);
      bool is_aligned = out_.use_alignment(window);
      std::string type = cat("fm_vector<", memory_type(window.dtype), ", ", kMatmulLanes, ", ",
                             is_aligned ? std::min(kVectorBytes, kMatmulLanes * item) : item, ">");
      members += cat(type, " w", position, "; ");
      loads.push_back(cat("*(const ", type, "*)(", out_.pointer(window), " + element)"));
      if (is_aligned && (item > 1 || b_.sizes[0].value() % kVectorBytes == 0))
        prefetches += cat("fm_prefetch_bytes(", out_.pointer(window), " + element, count * ", item, "); ");
    }
    out_.line("struct Loaded { ", members, "};");
    out_.line("auto prefetch = [&](i64 element, i32 count) { ", prefetches, "};");
    out_.line("auto load = [&](i64 element) { return Loaded{", join(loads), "}; };");
  }

  void write_finish() {
    const Window& result = program_.windows[fusion::result_window(0)];
    out_.open(
        "auto finish = [&](i64 element, const fm_products& products, const Loaded& loaded) "
        "__attribute__((always_inline))");
    if (result.buffer != kNone) out_.line("*(fm_products*)(", out_.pointer(result), " + element) = products;");
    if (!program_.parts.empty()) {
      out_.line("const ", out_.source.indices.type(), " i = (u64)element / ", kMatmulLanes, ";");
      out_.write_epilogue(
          0, [](int window) { return window == fusion::result_window(0) ? "products" : cat("loaded.w", window); });
    }
    out_.close();
    out_.line(";");
  }

  CompoundWriter& out_;
  const fusion::Program& program_;
  const Window& a_;
  const Window& b_;
  const bool has_maps_;
  MatmulTiling tiling_;
};

}  // namespace

void write_matmul(CompoundWriter& writer) { MatmulWriter(writer).write(); }

}  // namespace fulmen::codegen
