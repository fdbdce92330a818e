#include "kernels/cuda_writer.h"
#include "codegen/preludes.h"
#include "kernels/movement/transpose.h"

namespace fulmen::codegen {

void write_transpose(CompoundWriter& writer) {
  using fusion::kTileSide;
  const fusion::Window& result = writer.program.windows[fusion::kTransposedWindow];
  int64_t tiles = product(result.sizes).value() / (kTileSide * kTileSide);
  writer.source.name = "fulmen_transpose";
  writer.source.prelude += preludes::cuda_transpose();
  writer.source.tasks = tiles;
  writer.begin(kTileSide * kTileSide / 16);  // A thread transposes four bytes by four.
  int64_t turns = writer.blocks_of_part(0).value() / tiles;
  writer.line("__shared__ __align__(16) u8 tile[", kTileSide * fusion::kTilePitch, "];");
  writer.line("fm_await_inputs();");
  writer.line("#pragma unroll");
  writer.open("for (i32 turn = 0; turn < ", turns, "; ++turn)");
  writer.write_part(0, {.block = cat("(blockIdx.x * ", turns, " + turn)")}, [](int /*window*/) { return "tile"; });
  writer.close();
  writer.line("__syncthreads();");
  writer.line("fm_store_transposed<", kTileSide, ", ", fusion::kTilePitch, ", ", result.sizes[1], ", ", result.sizes[0],
              ">(tile, ", writer.pointer(result), ");");
  writer.finish();
}

}  // namespace fulmen::codegen
