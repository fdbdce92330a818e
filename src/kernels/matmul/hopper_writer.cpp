#include "kernels/matmul/hopper_matmul.h"

#include <algorithm>
#include <array>

#include "codegen/cuda/lanes.h"
#include "codegen/scalar.h"
#include "kernels/cuda_writer.h"
#include "kernels/matmul/hopper_epilogue.h"

namespace fulmen::kernels {
namespace {

using namespace codegen;

constexpr int64_t kThreads = 384;

// Symbolic rows are in classes that end at these, and each has the tiling that is best across it.
constexpr std::array<int64_t, 3> kMostRowsOfClass = {512, 2048, 8192};
constexpr int64_t kSamplesOfClass = 12;

HopperTiling choose_tiling(const HopperMatmul& kernel, const Gpu& gpu, SizeClass& sizes) {
  const Expr& rows = kernel.a.sizes[0];
  Range range = rows.range();
  if (!rows.is_constant()) {
    auto found = std::ranges::find_if(kMostRowsOfClass, [&](int64_t most) { return sizes.at_most(rows, most); });
    range.high = found != kMostRowsOfClass.end() ? *found : 4 * kMostRowsOfClass.back();
    range.low = range.high / 4;
  }
  std::vector samples(kSamplesOfClass, kernel.problem(range.high));
  for (int64_t sample = 0; sample < kSamplesOfClass; ++sample)
    samples[sample].m -= (range.high - range.low) * sample / kSamplesOfClass;
  std::vector<HopperTiling> all = hopper_tilings(samples, gpu);
  return kernel.tiling.empty() ? all[0] : *std::ranges::find(all, kernel.tiling, &HopperTiling::name);
}

class Writer {
 public:
  Writer(const HopperMatmul& kernel, CudaWriter& writer)
      : out_(writer),
        kernel_(kernel),
        a_(kernel.a),
        b_(kernel.matmuls[0].b),
        has_maps_(writer.use_alignment(a_) && writer.use_alignment(b_)),
        tiling_(choose_tiling(kernel, writer.gpu, writer.source.sizes)) {
    if (!has_maps_) tiling_.cluster_m = tiling_.cluster_n = 1;
  }

  void write() {
    describe_launch();
    out_.begin(kernel_.name("hopper"), kThreads);
    out_.line("const fm_hopper_matmul<", element_type(a_.dtype), ", ", tiling_.m, ", ", tiling_.n, ", ",
              int{tiling_.is_ping_pong}, ", ", tiling_.cluster_m, ", ", tiling_.cluster_n, ", ", tiling_.stages, ", ",
              int{is_k_major(a_)}, ", ", int{is_k_major(b_)}, "> matmul(", out_.number(a_.sizes[0]), ", ", b_.sizes[0],
              ", ", b_.sizes[1], ");");
    std::string a = operand(a_, tiling_.cluster_n);
    std::string b = operand(b_, tiling_.cluster_m);
    write_loads();
    write_finish();
    out_.line("matmul.run(", a, ", ", b, ", ", out_.pointer(kernel_.matmuls[0].bias), ", prefetch, load, finish);");
    out_.finish(tiling_.cluster_blocks(), /*resident_blocks=*/1);
  }

 private:
  void describe_launch() {
    CudaSource& source = out_.source;
    out_.include("kernels/matmul/cuda_hopper.inc");
    int64_t cluster = tiling_.cluster_blocks();
    source.tasks = divide_up(a_.sizes[0], tiling_.m * tiling_.cluster_m) *
                   divide_up(b_.sizes[0], tiling_.n * tiling_.cluster_n) * cluster;
    source.most_blocks = out_.gpu.multiprocessors / cluster * cluster;
    source.shared_bytes = tiling_.shared_bytes;
    source.is_for_one_architecture = true;
  }

  // Each of the blocks that share an operand copies its part of a panel's lines.
  std::string operand(const Window& window, int64_t sharers) {
    const Expr& lines = window.sizes[is_k_major(window) ? 0 : 1];
    const Expr& length = window.sizes[is_k_major(window) ? 1 : 0];
    if (has_maps_)
      return out_.tensor_map({window.buffer, window.offset, lines, length, line_stride(window), kPanelSide / sharers});
    return cat("fm_unaligned_matrix{", out_.pointer(window), ", (i32)", out_.number(lines), ", ", length, ", ",
               line_stride(window), "}");
  }

  // The vector of `loaded[1]` is the member `w1` of what is loaded.
  void write_loads() {
    std::string members;
    std::string prefetches;
    std::vector<std::string> loads;
    for (size_t position = 0; position < kernel_.loaded.size(); ++position) {
      const Window& window = kernel_.loaded[position];
      int64_t item = item_size(window.dtype);
      bool is_aligned = out_.use_alignment(window);
      std::string type = cat("fm_vector<", memory_type(window.dtype), ", ", kEpilogueLanes, ", ",
                             is_aligned ? std::min(kVectorBytes, kEpilogueLanes * item) : item, ">");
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
    const Window& result = kernel_.matmuls[0].result;
    out_.open(
        "auto finish = [&](i64 element, const fm_results& result0, const Loaded& loaded) "
        "__attribute__((always_inline))");
    if (result.is_stored()) out_.line("*(fm_results*)(", out_.pointer(result), " + element) = result0;");
    if (kernel_.epilogue) {
      out_.line("const ", out_.source.indices.type(), " i = (u64)element / ", kEpilogueLanes, ";");
      out_.write_hook(*kernel_.epilogue);
    }
    out_.close();
    out_.line(";");
  }

  CudaWriter& out_;
  const HopperMatmul& kernel_;
  const Window& a_;
  const Window& b_;
  const bool has_maps_;
  HopperTiling tiling_;
};

}  // namespace

void HopperMatmul::write(CudaWriter& out) const { Writer(*this, out).write(); }

}  // namespace fulmen::kernels
