#include "kernels/hopper_matmul/hopper_matmul.h"

#include <algorithm>
#include <array>

#include "codegen/cuda/lanes.h"
#include "codegen/scalar.h"
#include "kernels/cuda_writer.h"
#include "kernels/hopper_matmul/epilogue.h"

namespace fulmen::kernels {
namespace {

using namespace codegen;

constexpr int64_t kThreads = 384;
constexpr int64_t kDepthOfPart = 16;
constexpr const char* kForEachVector = "_Pragma(\"unroll\") for (int v = 0; v < 4; ++v)";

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
    out_.begin(kernel_.windows ? cat("fulmen_hopper_convolution", kernel_.epilogue ? "_epilogue" : "")
                               : kernel_.name("hopper"),
               kThreads);
    int64_t parts = divide_up(std::min(b_.sizes[1].value(), kPanelSide), kDepthOfPart);
    std::vector<std::string> sizes;
    for (const Expr& size : {a_.sizes[0], b_.sizes[0], b_.sizes[1]}) sizes.push_back(out_.argument(size));
    sizes.push_back(kernel_.windows ? cat(kernel_.windows->taps()) : "1");
    out_.line("const fm_hopper_matmul<", element_type(a_.dtype), ", ", tiling_.m, ", ", tiling_.n, ", ",
              int{tiling_.is_ping_pong}, ", ", tiling_.cluster_m, ", ", tiling_.cluster_n, ", ", tiling_.stages, ", ",
              parts, ", ", int{is_k_major(a_)}, ", ", int{is_k_major(b_)}, "> matmul(", join(sizes), ");");
    out_.line("const ", kernel_.windows ? image(*kernel_.windows) : matrix("a", a_, tiling_.m, tiling_.cluster_n), ";");
    out_.line("const ", matrix("b", b_, tiling_.n, tiling_.cluster_m), ";");
    write_loads();
    write_finish();
    out_.line("matmul.run(a, b, ", out_.pointer(kernel_.matmuls[0].bias), ", load, finish);");
    out_.finish(tiling_.cluster_blocks(), /*resident_blocks=*/1);
  }

 private:
  void describe_launch() {
    CudaSource& source = out_.source;
    out_.include("kernels/hopper_matmul/cuda_matmul.inc");
    int64_t cluster = tiling_.cluster_blocks();
    source.tasks = divide_up(a_.sizes[0], tiling_.m * tiling_.cluster_m) *
                   divide_up(b_.sizes[0], tiling_.n * tiling_.cluster_n) * cluster;
    source.most_blocks = out_.gpu.multiprocessors / cluster * cluster;
    source.shared_bytes = tiling_.shared_bytes;
    source.is_for_one_architecture = true;
  }

  std::string matrix(std::string_view name, const Window& window, int64_t side, int64_t sharers) {
    const Expr& lines = window.sizes[is_k_major(window) ? 0 : 1];
    const Expr& length = window.sizes[is_k_major(window) ? 1 : 0];
    const std::optional<ImplicitRows>& windows = kernel_.windows;
    if (!has_maps_) {
      return cat("fm_unaligned_matrix<", side, ", ", int{is_k_major(window)}, "> ", name, "{", out_.pointer(window),
                 ", (i32)", out_.number(lines), ", ", length, ", ", line_stride(window), ", ",
                 windows ? windows->tap_pitch : 0, "}");
    }
    TensorMap map{window.buffer, window.offset,       lines,
                  length,        line_stride(window), (is_k_major(window) ? side : kPanelSide) / sharers};
    if (windows) {
      map.batch_sizes = {windows->taps()};
      map.batch_strides = {windows->tap_pitch};
    }
    return cat("fm_mapped_matrix<", side, ", ", sharers, ", ", int{is_k_major(window)}, ", ", int{windows.has_value()},
               "> ", name, "{", out_.tensor_map(std::move(map)), "}");
  }

  std::string image(const ImageWindows& windows) {
    const auto& [rows, columns] = windows.axes;
    std::string axes = windows.windows_text(out_);
    if (!has_maps_)
      return cat("fm_unaligned_image<", tiling_.m, "> a{", windows.image_text(out_, a_, a_.sizes[1]), ", ", axes, "}");
    TensorMap map{a_.buffer,
                  a_.offset,
                  columns.size,
                  a_.sizes[1],
                  columns.pitch,
                  tiling_.m / tiling_.cluster_n,
                  {rows.size, windows.images},
                  {rows.pitch, windows.image_pitch}};
    for (const ImageWindows::Axis& axis : {columns, rows})
      map.windows.push_back({axis.stride, axis.padding, (axis.taps - 1) * axis.dilation});
    return cat("fm_mapped_image<", tiling_.m, ", ", tiling_.cluster_n, "> a{", out_.tensor_map(std::move(map)), ", ",
               axes, "}");
  }

  void write_loads() {
    std::string members;
    std::vector<std::string> loads;
    for (size_t position = 0; position < kernel_.loaded.size(); ++position) {
      const auto& [window, is_same_in_every_row] = kernel_.loaded[position];
      int64_t item = item_size(window.dtype);
      bool is_aligned = out_.use_alignment(window);
      std::string type = cat("fm_vector<", memory_type(window.dtype), ", ", kEpilogueLanes, ", ",
                             is_aligned ? std::min(kVectorBytes, kEpilogueLanes * item) : item, ">");
      members += cat(type, " w", position, is_same_in_every_row ? "; " : "[4]; ");
      std::string load = cat(" = *(const ", type, "*)(", out_.pointer(window), " + chunk.");
      loads.push_back(is_same_in_every_row ? cat("loaded.w", position, load, "column);")
                                           : cat(kForEachVector, " loaded.w", position, "[v]", load, "elements[v]);"));
    }
    out_.line("struct Loaded { ", members, "};");
    out_.open("auto load = [&](const fm_chunk& chunk) __attribute__((always_inline))");
    out_.line("Loaded loaded;");
    for (const std::string& load : loads) out_.line(load);
    out_.line("return loaded;");
    out_.close();
    out_.line(";");
  }

  void write_finish() {
    const Window& result = kernel_.matmuls[0].result;
    std::string index = cat("const ", out_.source.indices.type(), " i = ");
    out_.open(
        "auto finish = [&](const fm_chunk& chunk, const fm_results (&results)[4], const Loaded& loaded) "
        "__attribute__((always_inline))");
    if (result.is_stored())
      out_.line(kForEachVector, " *(fm_results*)(", out_.pointer(result), " + chunk.elements[v]) = results[v];");
    if (kernel_.epilogue && kernel_.epilogue->scope == Hook::kWarp) {
      out_.line(index, "((i64)(chunk.first_row / ", kSummedRows, ") * matmul.n + chunk.column) / ", kEpilogueLanes,
                ";");
      out_.line("const i32 x = threadIdx.x % 32 / 8;");
      out_.line("u64* const scratch = nullptr;");
      out_.line("const auto& result0 = results;");
      out_.write_hook(*kernel_.epilogue);
    } else if (kernel_.epilogue) {
      out_.open(kForEachVector);
      out_.line(index, "(u64)chunk.elements[v] / ", kEpilogueLanes, ";");
      out_.line("const auto& result0 = results[v];");
      out_.write_hook(*kernel_.epilogue);
      out_.close();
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
