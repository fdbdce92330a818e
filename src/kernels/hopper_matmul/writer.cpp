#include <algorithm>
#include <array>
#include <map>
#include <utility>

#include "codegen/cuda/lanes.h"
#include "codegen/scalar.h"
#include "kernels/cuda_writer.h"
#include "kernels/hopper_matmul/kernel.h"

namespace fulmen::kernels {
namespace {

// Of the weights of a short matmul, while the previous kernel runs.
constexpr int kPrefetchedSteps = 12;

using namespace codegen;
using Operand = HopperMatmul::Operand;

constexpr int64_t kThreads = 384;
constexpr int64_t kDepthOfPart = 16;
constexpr const char* kForEachVector = "_Pragma(\"unroll\") for (int v = 0; v < 4; ++v)";
constexpr const char* kInlined = " __attribute__((always_inline))";

// Symbolic rows are in classes that end at these, and each has the tiling that is best across it.
constexpr std::array<int64_t, 4> kMostRowsOfClass = {64, 256, 2048, 8192};
constexpr int64_t kSamplesOfClass = 12;

HopperTiling choose_tiling(const HopperMatmul& kernel, const Gpu& gpu, SizeClass& sizes) {
  const Expr& rows = kernel.members[0].m();
  std::vector samples(rows.is_constant() ? 1 : kSamplesOfClass, kernel.problem);
  if (!rows.is_constant()) {
    auto found = std::ranges::find_if(kMostRowsOfClass, [&](int64_t most) { return sizes.at_most(rows, most); });
    int64_t high = found != kMostRowsOfClass.end() ? *found : 4 * kMostRowsOfClass.back();
    int64_t low = found != kMostRowsOfClass.begin() ? found[-1] : high / 4;
    for (int64_t sample = 0; sample < kSamplesOfClass; ++sample) {
      for (size_t member = 0; member < kernel.members.size(); ++member) {
        if (kernel.members[member].m() == rows)
          samples[sample].members[member].m = high - (high - low) * sample / kSamplesOfClass;
      }
    }
  }
  std::vector<HopperTiling> all = hopper_tilings(samples, gpu);
  return kernel.tiling.empty() ? all[0] : *std::ranges::find(all, kernel.tiling, &HopperTiling::name);
}

bool use_alignments(const HopperMatmul& kernel, CudaWriter& out) {
  bool are_aligned = true;
  for (const HopperMatmul::Member& member : kernel.members) {
    for (const Operand& a : member.a) are_aligned &= out.use_alignment(a);
    for (const HopperMatmul::Weight& weight : member.weights) {
      for (const Operand& b : weight.b) are_aligned &= out.use_alignment(b);
    }
  }
  return are_aligned;
}

class Writer {
 public:
  Writer(const HopperMatmul& kernel, CudaWriter& writer)
      : out_(writer),
        kernel_(kernel),
        first_(kernel.members[0]),
        has_maps_(use_alignments(kernel, writer)),
        tiling_(choose_tiling(kernel, writer.gpu, writer.source.sizes)),
        width_(tiling_.n / kernel.problem.weights) {
    if (!has_maps_) tiling_.cluster_m = tiling_.cluster_n = 1;
  }

  void write() {
    describe_launch();
    out_.begin(name(), kThreads);
    out_.line("typedef ", element_type(first_.a[0].dtype), " E;");
    out_.line("typedef fm_tiling<", tiling_.m, ", ", tiling_.n, ", ", int{tiling_.is_ping_pong}, ", ",
              tiling_.cluster_m, ", ", tiling_.cluster_n, ", ", tiling_.splits, ", ", tiling_.stages, ", ",
              kernel_.problem.weights, "> Tiling;");
    write_work();
    write_terms();
    for (size_t map = 0; map < out_.source.tensor_maps.size(); ++map)
      out_.line("if (threadIdx.x == 32) fm_prefetch_map(map", map, ");");
    write_lookup("biases", cat("fm_biases<", kernel_.problem.weights, ">"), [&](const HopperMatmul::Member& member) {
      return cat("{{", join(member.weights, ", ", [&](const auto& weight) { return out_.pointer(weight.bias); }), "}}");
    });
    first_.weights[0].result.dtype == DType::kF32 ? write_float_results() : write_rounded_results();
    out_.line("fm_hopper_matmul<E, Tiling, Work, ", count_parts(), ", ", int{is_k_major(first_.a[0])}, ", ",
              int{kernel_.problem.is_b_k_major}, ", ", int{has_maps_}, ", ",
              tiling_.m == kPanelSide && !is_grouped() ? kPrefetchedSteps : 0, ">{work}.run(terms, biases, results);");
    out_.finish(tiling_.cluster_blocks(), /*resident_blocks=*/1);
  }

 private:
  bool is_grouped() const { return kernel_.group_ends.is_stored(); }
  bool divides_k() const { return kernel_.stacking == Stacking::kPartsOfK || kernel_.stacking == Stacking::kGroupsOfK; }

  std::string name() const {
    bool has_epilogue =
        std::ranges::any_of(kernel_.members, [](const auto& member) { return member.epilogue.has_value(); });
    bool has_several = kernel_.members.size() > 1 || first_.weights.size() > 1 || first_.a.size() > 1;
    return cat("fulmen_", is_grouped() ? "grouped_" : "", "hopper_",
               kernel_.windows ? "convolution"
               : has_several   ? "matmuls"
                               : "matmul",
               kernel_.stacking == Stacking::kPartsOfK ? "_in_parts" : "", has_epilogue ? "_epilogue" : "");
  }

  int64_t count_parts() const {
    int64_t depth = 0;
    for (const HopperMatmul::Member& member : kernel_.members) {
      for (const Operand& a : member.a) depth = std::max(depth, a.sizes[1].range().high);
    }
    return divide_up(kernel_.stacking == Stacking::kGroupsOfK ? kPanelSide : std::min(depth, kPanelSide), kDepthOfPart);
  }

  void describe_launch() {
    CudaSource& source = out_.source;
    out_.include("kernels/hopper_matmul/cuda_matmul.inc");
    int64_t cluster = tiling_.cluster_blocks();
    for (const HopperMatmul::Member& member : kernel_.members) {
      Expr row_tiles = divide_up(member.m(), tiling_.m * tiling_.cluster_m);
      row_tiles = kernel_.stacking == Stacking::kGroupsOfM ? row_tiles + member.matrices : row_tiles * member.matrices;
      source.tasks = source.tasks + row_tiles * divide_up(member.n(), width_ * tiling_.cluster_n) * cluster;
    }
    // Blocks that share K have one tile only.
    if (tiling_.splits == 1) source.most_blocks = out_.gpu.multiprocessors / cluster * cluster;
    source.shared_bytes = tiling_.shared_bytes;
    source.is_for_one_architecture = true;
  }

  void write_work() {
    std::string members = join(kernel_.members, ", ", [&](const HopperMatmul::Member& member) {
      Expr steps = 0;
      for (const Operand& a : member.a) steps = steps + divide_up(a.sizes[1], kPanelSide);
      if (kernel_.windows) steps = steps * kernel_.windows->taps();
      if (kernel_.stacking == Stacking::kPartsOfK) steps = divide_up(steps, member.matrices.value());
      return cat("{",
                 join(Shape{member.m(), member.n(), steps, member.matrices}, ", ",
                      [&](const Expr& size) { return out_.argument(size); }),
                 "}");
    });
    if (is_grouped()) {
      bool divides_rows = kernel_.stacking == Stacking::kGroupsOfM;
      out_.line("typedef fm_grouped_work<Tiling, ", int{divides_rows}, "> Work;");
      std::string total = out_.argument(first_.a[0].sizes[divides_rows ? 0 : 1]);
      return out_.line("const Work work{", members, ", ", out_.pointer(kernel_.group_ends), ", ", total, "};");
    }
    const char* stacking = kernel_.stacking == Stacking::kBatch ? "fm_batch"
                           : divides_k()                        ? "fm_parts_of_k"
                                                                : "fm_one_matrix";
    out_.line("typedef fm_even_work<Tiling, ", kernel_.members.size(), ", ", stacking, "> Work;");
    out_.line("const Work work{{", members, "}};");
  }

  // Has `write_case` write what each member does, in a function with the parameter `task`.
  void write_function(std::string_view head, const std::function<void(const HopperMatmul::Member&)>& write_case) {
    out_.open("auto ", head, kInlined);
    for (size_t member = 0; member < kernel_.members.size(); ++member) {
      out_.open(member > 0 ? "else " : "",
                member + 1 < kernel_.members.size() ? cat("if (task.member == ", member, ")") : "");
      write_case(kernel_.members[member]);
      out_.close();
    }
    out_.close();
    out_.line(";");
  }

  void write_lookup(std::string_view name, const std::string& type,
                    const std::function<std::string(const HopperMatmul::Member&)>& value) {
    write_function(cat(name, " = [&](const fm_task& task)"),
                   [&](const auto& member) { out_.line("return ", type, value(member), ";"); });
  }

  void write_terms() {
    write_function("terms = [&](const fm_task& task, auto feed)", [&](const HopperMatmul::Member& member) {
      for (size_t term = 0; term < member.a.size(); ++term) {
        const Operand& own = member.a[term];
        std::string a = kernel_.windows ? image(own, *kernel_.windows) : matrix(own, tiling_.m, tiling_.cluster_n);
        std::vector<std::string> b;
        b.reserve(member.weights.size());
        for (const HopperMatmul::Weight& weight : member.weights)
          b.push_back(matrix(weight.b[term], width_, tiling_.cluster_m));
        std::string k = divides_k() ? "fm_any_depth" : out_.argument(own.sizes[1]);
        out_.line("feed(", a, ", ", b.size() == 1 ? b[0] : cat("fm_two_weights<decltype(", b[0], ")>{", join(b), "}"),
                  ", ", k, ", ", kernel_.windows ? kernel_.windows->taps() : 1, ");");
      }
    });
  }

  std::string matrix(const Operand& operand, int64_t side, int64_t sharers) {
    const Expr& lines = operand.sizes[is_k_major(operand) ? 0 : 1];
    const Expr& length = operand.sizes[is_k_major(operand) ? 1 : 0];
    const Expr& stride = line_stride(operand);
    bool repeats_lines = kernel_.stacking == Stacking::kGroupsOfK;
    const char* stack = repeats_lines        ? "fm_of_lines"
                        : kernel_.windows    ? "fm_of_taps"
                        : operand.pitch != 0 ? "fm_of_matrices"
                                             : "fm_flat";
    if (!has_maps_) {
      return cat("fm_unaligned_matrix<", side, ", ", int{is_k_major(operand)}, ", ", stack, ">{", out_.pointer(operand),
                 ", (i32)", out_.number(lines), ", ", length, ", ", stride, ", ", out_.number(operand.pitch), "}");
    }
    TensorMap map{operand.buffer, operand.offset, lines,
                  length,         stride,         (is_k_major(operand) ? side : kPanelSide) / sharers};
    if (repeats_lines) {
      map.batch_sizes = {std::exchange(map.lines, kPanelSide)};
      map.batch_strides = {stride};
    } else if (operand.pitch != 0) {
      map.batch_sizes = {kernel_.windows ? kernel_.windows->taps() : first_.matrices};
      map.batch_strides = {operand.pitch};
    }
    return cat("fm_mapped_matrix<", side, ", ", sharers, ", ", int{is_k_major(operand)}, ", ", stack, ">{",
               out_.tensor_map(std::move(map)), "}");
  }

  std::string image(const Window& a, const ImageWindows& windows) {
    const auto& [rows, columns] = windows.axes;
    std::string axes = windows.windows_text(out_);
    if (!has_maps_)
      return cat("fm_unaligned_image<", tiling_.m, ">{", windows.image_text(out_, a, a.sizes[1]), ", ", axes, "}");
    TensorMap map{a.buffer,
                  a.offset,
                  columns.size,
                  a.sizes[1],
                  columns.pitch,
                  tiling_.m / tiling_.cluster_n,
                  {rows.size, windows.images},
                  {rows.pitch, windows.image_pitch}};
    for (const ImageWindows::Axis& axis : {columns, rows})
      map.windows.push_back({axis.stride, axis.padding, (axis.taps - 1) * axis.dilation});
    return cat("fm_mapped_image<", tiling_.m, ", ", tiling_.cluster_n, ">{", out_.tensor_map(std::move(map)), ", ",
               axes, "}");
  }

  void write_float_results() {
    write_lookup("result_of", "",
                 [&](const HopperMatmul::Member& member) { return out_.pointer(member.weights[0].result); });
    out_.line("const fm_float_results<Tiling, decltype(result_of)> results{result_of};");
  }

  void write_rounded_results() {
    declare_loaded();
    write_function("load = [&](const fm_task& task, const fm_chunk& chunk, bool has_new_rows, Loaded& loaded)",
                   [&](const HopperMatmul::Member& member) {
                     for (const Loaded& loaded : member.loaded) write_load(member.epilogue.value(), loaded);
                   });
    write_function(
        "finish = [&](const fm_task& task, const fm_chunk& chunk, const fm_results (&results)[4], "
        "const fm_results (&partners)[4], const Loaded& loaded)",
        [&](const HopperMatmul::Member& member) { write_finish(member); });
    out_.line("const fm_rounded_results<E, Tiling, ", kernel_.problem.mirror,
              ", Loaded, decltype(load), decltype(finish)> results{load, finish};");
  }

  std::string type_of(const Hook& epilogue, const Loaded& loaded) {
    DType dtype = epilogue.program.buffers[loaded.buffer].dtype;
    if (loaded.kind == Loaded::kOneForVector) return cat(memory_type(dtype));
    int64_t item = item_size(dtype);
    bool is_aligned = out_.use_alignment({epilogue.buffers[loaded.buffer], dtype});
    return cat("fm_vector<", memory_type(dtype), ", ", kEpilogueLanes, ", ",
               is_aligned ? std::min(kVectorBytes, kEpilogueLanes * item) : item, ">");
  }

  void declare_loaded() {
    std::map<int, std::string> slots;
    for (const HopperMatmul::Member& member : kernel_.members) {
      for (const Loaded& loaded : member.loaded)
        slots[loaded.slot] = cat(type_of(member.epilogue.value(), loaded), " w", loaded.slot,
                                 loaded.kind == Loaded::kOfColumns ? "; " : "[4]; ");
    }
    out_.line("struct Loaded { ", join(slots, "", [](const auto& slot) { return slot.second; }), "};");
  }

  std::string vector_index() const {
    return cat("const ", out_.source.indices.type(), " i = (u64)chunk.elements[v] / ", kEpilogueLanes, ";");
  }

  void write_load(const Hook& epilogue, const Loaded& loaded) {
    std::string load = cat(" = *(const ", type_of(epilogue, loaded), "*)(p", epilogue.buffers[loaded.buffer], " + ");
    if (loaded.kind == Loaded::kOfColumns) return out_.line("loaded.w", loaded.slot, load, "chunk.column);");
    if (loaded.kind == Loaded::kOfElements)
      return out_.line(kForEachVector, " loaded.w", loaded.slot, "[v]", load, "chunk.elements[v]);");
    auto id = sole_load(epilogue.program, loaded.buffer) - epilogue.program.instructions.data();
    out_.line(loaded.repeats ? "if (has_new_rows) " : "", kForEachVector, " { ", vector_index(), " loaded.w",
              loaded.slot, "[v]", load, "(", out_.source.indices.text(out_.schedule_of(epilogue).placements[id].base),
              ")); }");
  }

  void write_finish(const HopperMatmul::Member& member) {
    for (size_t weight = 0; weight < member.weights.size(); ++weight) {
      const Window& result = member.weights[weight].result;
      if (!result.is_stored()) continue;
      const char* place =
          result.strides[0] == result.sizes[1] ? "chunk.elements[v]" : "(2 * chunk.elements[v] - chunk.column)";
      out_.line(kForEachVector, " *(fm_results*)(", out_.pointer(result), " + ", place,
                ") = ", weight == 0 ? "results" : "partners", "[v];");
    }
    if (!member.epilogue) return;
    if (member.epilogue->scope == Hook::kWarp) {
      out_.line("const ", out_.source.indices.type(), " i = ((i64)(chunk.first_row / ", kSummedRows,
                ") * task.n + chunk.column) / ", kEpilogueLanes, ";");
      out_.line("const i32 x = threadIdx.x % 32 / 8;");
      out_.line("u64* const scratch = nullptr;");
      out_.line("const auto& result = results;");
      return out_.write_hook(*member.epilogue);
    }
    out_.open(kForEachVector);
    out_.line(vector_index());
    out_.line("const auto &result = results[v], &partner = partners[v];");
    out_.write_hook(*member.epilogue);
    out_.close();
  }

  CudaWriter& out_;
  const HopperMatmul& kernel_;
  const HopperMatmul::Member& first_;
  const bool has_maps_;
  HopperTiling tiling_;
  const int64_t width_;  // Of a tile, in one weight.
};

}  // namespace

void HopperMatmul::write(CudaWriter& out) const { Writer(*this, out).write(); }

}  // namespace fulmen::kernels
