#include "kernels/cuda_writer.h"
#include "codegen/cuda/lanes.h"
#include "codegen/preludes.h"
#include "kernels/movement/embedding_gradients.h"

namespace fulmen::codegen {

void write_sum_rows(CompoundWriter& writer) {
  constexpr int64_t kWarps = 4;
  constexpr int64_t kVectorsOfThread = 2;
  const std::vector<fusion::Window>& windows = writer.program.windows;
  const fusion::Window& summands = windows[fusion::kSummands];
  const fusion::Window& addend = windows[fusion::kAddend];
  const Expr& rows = windows[fusion::kSums].sizes[0];
  int64_t width = summands.sizes[1].value();
  int64_t slabs = fusion::divide_up(width * item_size(summands.dtype), 32 * kVectorsOfThread * kVectorBytes);
  bool sums_chunks = windows[fusion::kChunkSums].buffer == fusion::kNone;

  writer.source.name = sums_chunks ? "fulmen_sum_chunks" : "fulmen_sum_rows";
  writer.source.prelude += preludes::cuda_sum_rows();
  writer.source.tasks = fusion::divide_up(rows * slabs, kWarps);
  writer.begin(kWarps * 32);
  writer.line("fm_await_inputs();");
  writer.line("const i64 task = (i64)blockIdx.x * ", kWarps, " + threadIdx.x / 32, row = task / ", slabs, ";");
  writer.line("if (row >= ", writer.number(rows), ") return;");
  bool is_aligned = writer.use_alignment(summands) && (addend.buffer == fusion::kNone || writer.use_alignment(addend));
  auto pointer = [&](fusion::SumRowsWindow window) { return writer.pointer(windows[window]); };
  writer.line("fm_row_sum<", element_type(summands.dtype), ", ", width, ", ", kVectorsOfThread, ", ",
              fusion::kLookupsOfChunk, ", ", int{is_aligned}, "> sum{", pointer(fusion::kSummands), ", ",
              pointer(fusion::kOrder), ", (i32)(task % ", slabs, ")};");
  std::string more = sums_chunks ? "" : cat(pointer(fusion::kChunkSums), ", ", pointer(fusion::kAddend), ", ");
  writer.line("sum.", sums_chunks ? "of_chunk" : "of_row", "(row, ", pointer(fusion::kBounds), ", ", more,
              pointer(fusion::kSums), ");");
  writer.finish();
}

}  // namespace fulmen::codegen
