#include "kernels/cuda_writer.h"
#include "codegen/formats.h"
#include "codegen/preludes.h"
#include "kernels/matmul/packed_weights.h"

namespace fulmen::codegen {
namespace {

constexpr int64_t kThreads = 256;
constexpr int64_t kElementsOfThread = 32;

}  // namespace

void write_unpack(CompoundWriter& writer) {
  const std::vector<fusion::Window>& windows = writer.program.windows;
  const fusion::Window& codes = windows[fusion::kCodesWindow];
  const fusion::Window& result = windows[fusion::kUnpackedWindow];
  int64_t rows = result.sizes[0].value();
  int64_t depth = result.sizes[1].value();
  writer.source.name = "fulmen_unpack";
  writer.source.prelude += cat(preludes::cuda_products(), preludes::cuda_packed());
  writer.source.tasks =
      fusion::divide_up(rows * fusion::divide_up(depth, kPackingUnit) * kPackingUnit, kThreads * kElementsOfThread);
  writer.begin(kThreads);
  writer.line("fm_await_inputs();");
  writer.line("fm_unpack<", element_type(result.dtype), ", ", packing_type(writer.program.packing, depth), ", ", rows,
              ", ", kThreads, ", ", kElementsOfThread, ", ", int{writer.use_alignment_of_codes(codes)}, ">(",
              writer.pointer(codes), ", ", writer.pointer(windows[fusion::kScalesWindow]), ", ",
              writer.pointer(windows[fusion::kFactorWindow]), ", ", writer.pointer(result), ");");
  writer.finish();
}

}  // namespace fulmen::codegen
