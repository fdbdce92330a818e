// Indices composed through repeated interleaves, at sizes that no test could allocate.
#include "codegen/cpu/emit.h"
#include "codegen/cuda/emit.h"
#include "fusion/kernel.h"
#include "kernel_harness.h"

namespace fulmen::testing {
namespace {

Value interleaved(Sketch& s, Value x, int64_t rows, int times) {
  Expr length = x.size(0);
  for (int step = 0; step < times; ++step) {
    Value columns = ops::transpose(s.b, ops::reshape(s.b, x, {rows, floor_div(length, rows)}), 0, 1);
    x = ops::reshape(s.b, ops::copy(s.b, columns, contiguous_strides(columns.sizes())), {length});
  }
  return x;
}

using IndexChains = OnEachDevice;

TEST_P(IndexChains, ReachTheRightElementsPast32Bits) {
  constexpr int64_t kRows = 3;
  constexpr int64_t kSamples = 96;
  constexpr int kTimes = 3;
  for (bool is_symbolic : {false, true}) {
    for (int64_t columns : {int64_t{1} << 16, (int64_t{1} << 29) + 1, int64_t{1} << 30, (int64_t{1} << 40) - 3}) {
      Sketch s(device());
      Expr width = is_symbolic ? s.symbol(1000) : columns;
      Expr step = is_symbolic ? s.symbol(30) : columns / kSamples * kRows + 1;
      Value all = interleaved(s, ops::positions(s.b, {width * kRows}, 0, device()), kRows, kTimes);
      s.output(s.term(ops::slice(s.b, all, 0, 0, kSamples, step)) + 0);
      s.numbers = {columns, columns / kSamples * kRows + 1};
      Elements found = s.run()[0];
      for (int64_t sample = 0; sample < kSamples; ++sample) {
        int64_t place = sample * s.numbers[1];
        for (int time = 0; time < kTimes; ++time) place = place % kRows * columns + place / kRows;
        ASSERT_EQ(found.at(sample), place) << columns;
      }
    }
  }
}

FULMEN_ON_EACH_DEVICE(IndexChains);

TEST(IndexWidth, FollowsTheSizeHoweverLongTheChain) {
  for (Device device : {Device{}, Device{Device::kCuda, 0}}) {
    for (const auto& [bits, type] : {std::pair(16, "i32"), {28, "i32"}, {30, "i64"}, {36, "i64"}}) {
      Sketch s(device);
      s.output(interleaved(s, s.input(DType::kU8, {int64_t{3} << bits}), 3, 12));
      Trace fused = s.fused();
      for (const OpRef& op : fused.ops) {
        if (!op->is(Family::kFusion)) continue;
        const loops::Program& program = fusion::fusion_of(*op).program;
        codegen::Indices indices =
            device.is_cuda() ? codegen::emit_cuda(program, {}, true).indices : codegen::emit_cpu(program, {}).indices;
        EXPECT_EQ(indices.type(), type) << bits;
      }
    }
  }
}

}  // namespace
}  // namespace fulmen::testing
