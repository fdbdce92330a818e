#include "kernels/attention/attention.h"

#include <array>
#include <bit>

#include "codegen/scalar.h"
#include "kernels/cuda_writer.h"
#include "loops/program_builder.h"

namespace fulmen::kernels {
namespace {

constexpr int64_t kThreads = 256;
constexpr int64_t kFeaturesOfThread = 8;
constexpr int64_t kKeysOfThread = 4;
constexpr int64_t kMaxHeads = 4;

// The blocks that share a long context form a cluster, which merges their parts in shared memory.
constexpr int64_t kMaxSplits = 8;
constexpr int64_t kRoundsWithoutSplit = 2;

// About one for each multiprocessor.
constexpr int64_t kBusyBlocks = 128;

struct Division {
  int64_t splits = 1;  // Blocks that share the keys.
  int64_t heads = 1;   // Of one group, for which a block reads them once.
};

Division divide(CudaWriter& writer, const Shape& keys, const Window& mask, const Expr& queries, int64_t group) {
  codegen::SizeClass& sizes = writer.source.sizes;
  auto threads_of_key = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(keys[3].value() / kFeaturesOfThread)));
  int64_t keys_at_once = kThreads / threads_of_key * kKeysOfThread;
  Division division;
  if (writer.gpu.has_clusters && !sizes.at_most(keys[2], kRoundsWithoutSplit * keys_at_once) &&
      sizes.at_most(queries, kMaxHeads * kBusyBlocks)) {
    division.splits = kMaxSplits;
  }
  if (mask.buffer != kNone && mask.strides[1] != 0) return division;
  for (int64_t heads = 2; heads <= kMaxHeads; ++heads) {
    if (group % heads == 0 && !sizes.at_most(queries * division.splits, heads * kBusyBlocks - 1))
      division.heads = heads;
  }
  return division;
}

// The pointer to a block's part of a window, and the stride of the dimension that it runs along.
std::string strided(CudaWriter& writer, const Window& window, std::string_view head, bool has_position, int dim) {
  if (window.buffer == kNone) return "{}";
  std::string text = cat("{", writer.pointer(window));
  std::array<std::string_view, 3> places = {"batch", head, has_position ? "position" : ""};
  for (size_t outer = 0; outer < places.size(); ++outer) {
    if (!places[outer].empty() && window.strides[outer] != 0)
      text += cat(" + ", places[outer], " * ", writer.number(window.strides[outer]));
  }
  return cat(text, ", ", writer.number(window.strides[dim]), "}");
}

}  // namespace

void TiledAttention::write(CudaWriter& writer) const {
  constexpr int64_t kTileRows = 16;
  constexpr int64_t kWarps = 4;
  int64_t heads = q.sizes[1].value();
  int64_t tiles = divide_up(q.sizes[2].value(), kTileRows);

  writer.include("kernels/attention/cuda_tiled_attention.inc");
  writer.source.tasks = q.sizes[0] * (heads * tiles);
  writer.begin("fulmen_tiled_attention", kWarps * 32);
  writer.line("const u32 batch = blockIdx.x / ", tiles * heads, ", head = blockIdx.x / ", tiles, " % ", heads,
              ", group = head / ", heads / k.sizes[1].value(), ";");
  bool is_aligned = writer.use_alignment(q) && writer.use_alignment(k) && writer.use_alignment(v);
  bool has_mask = mask.buffer != kNone;
  writer.line("fm_tiled_attention<", element_type(q.dtype), ", ", q.sizes[2], ", ", k.sizes[2], ", ", q.sizes[3], ", ",
              kWarps, ", ", int{has_mask}, ", ", int{is_causal}, ", ", int{is_aligned}, ">::run(");
  for (const Window* window : {&q, &k, &v, &mask, &result}) {
    bool is_shared = window == &k || window == &v;
    writer.line("    ", strided(writer, *window, is_shared ? "group" : "head", false, 2), ",");
  }
  writer.line("    ", has_mask ? writer.number(mask.strides[3]) : "0", ", blockIdx.x % ", tiles, " * ", kTileRows, ", ",
              codegen::constant_text(loops::make_constant(scale, DType::kF32)), ");");
  writer.finish();
}

void DecodeAttention::write(CudaWriter& writer) const {
  int64_t heads = q.sizes[1].value();
  int64_t positions = q.sizes[2].value();
  int64_t group = heads / k.sizes[1].value();
  Division division = divide(writer, k.sizes, mask, q.sizes[0] * heads * positions, group);
  int64_t teams = heads / division.heads;

  writer.include("kernels/attention/cuda_attention.inc");
  writer.source.tasks = q.sizes[0] * (teams * positions * division.splits);
  writer.begin("fulmen_attention", kThreads);
  writer.line("const u32 task = blockIdx.x / ", division.splits, ";");
  writer.line("const u32 position = task % ", positions, ", batch = task / ", positions * teams, ";");
  writer.line("const u32 head = task / ", positions, " % ", teams, " * ", division.heads, ", group = head / ", group,
              ";");
  bool is_aligned = writer.use_alignment(q) && writer.use_alignment(k) && writer.use_alignment(v);
  bool has_mask = mask.buffer != kNone;
  writer.line("fm_attention<", element_type(q.dtype), ", ", q.sizes[3], ", ", division.heads, ", ", division.splits,
              ", ", kThreads, ", ", kKeysOfThread, ", ", int{has_mask}, ", ", int{is_aligned}, ">::run(");
  writer.line("    ", strided(writer, q, "head", true, 1), ",");
  writer.line("    ", strided(writer, k, "group", false, 2), ",");
  writer.line("    ", strided(writer, v, "group", false, 2), ",");
  writer.line("    ", strided(writer, mask, "head", true, 3), ",");
  writer.line("    ", strided(writer, result, "head", true, 1), ",");
  writer.line("    ", writer.number(k.sizes[2]), ", ", codegen::constant_text(loops::make_constant(scale, DType::kF32)),
              ");");
  writer.finish(division.splits);
}

}  // namespace fulmen::kernels
