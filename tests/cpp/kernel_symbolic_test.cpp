// Kernels that are compiled once, with symbolic sizes, and run with several.
#include <bit>
#include <cmath>
#include <numeric>

#include "kernel_layers.h"
#include "runtime/kernel.h"

namespace fulmen::testing {
namespace {

using ops::Term;

constexpr DType kF32 = DType::kF32;
constexpr Range kAnySize{0, kUnbounded};
constexpr Range kAnyNumber{-kUnbounded, kUnbounded};

::testing::AssertionResult matches_at(Sketch& s, double tolerance, std::initializer_list<Numbers> calls) {
  for (const Numbers& numbers : calls) {
    s.numbers = numbers;
    if (auto result = s.matches_reference(tolerance); !result) return result;
  }
  return ::testing::AssertionSuccess();
}

using SymbolicKernels = OnEachDevice;

TEST_P(SymbolicKernels, RowsMayHaveAnyLength) {
  Sketch s(device());
  Expr rows = s.symbol(40, kAnySize);
  layers::softmax(s, kF32, {rows, s.symbol(128, kAnySize)}, 1);
  EXPECT_TRUE(matches_at(s, 1e-6, {{0, 5}, {5, 0}, {1, 1}, {33, 128}, {7, 129}, {3, 1025}, {2, 2048}, {2, 40001}}));
}

TEST_P(SymbolicKernels, ColumnsMayHaveAnyLength) {
  Sketch s(device());
  Expr length = s.symbol(40, kAnySize);
  layers::softmax(s, kF32, {3, length, s.symbol(16, kAnySize)}, 1);
  EXPECT_TRUE(matches_at(s, 1e-6, {{0, 5}, {5, 0}, {1, 1}, {33, 16}, {300, 7}, {3, 301}}));
}

TEST_P(SymbolicKernels, ReducingNothingGivesTheIdentity) {
  Sketch s(device());
  Term flags = s.input(DType::kBool, {3, s.symbol(5, kAnySize)});
  for (const OpInfo* op : {&prims::kSum, &prims::kAmax, &prims::kProd, &prims::kAmin}) {
    s.output(ops::reduce(s.b, *op, flags, {1}, false));
  }
  s.numbers = {0};
  EXPECT_EQ(s.run(), (std::vector<Elements>{{0, 0, 0}, {0, 0, 0}, {1, 1, 1}, {1, 1, 1}}));
}

TEST_P(SymbolicKernels, TheLastFoldMayBeShort) {
  for (int64_t width : {40, 768}) {
    Sketch s(device());
    layers::rms_norm_backward(s, kF32, s.symbol(40000, kAnySize) * 2, width);
    EXPECT_EQ(s.count_kernels(), 2);
    EXPECT_TRUE(matches_at(s, 1e-5, {{0}, {1}, {32}, {71}}));
  }
}

TEST_P(SymbolicKernels, ASplitReductionStoresNothingForItsPadding) {
  for (int64_t width : {3, 264}) {
    Sketch s(device());
    layers::gelu_backward_with_bias(s, kF32, s.symbol(30000, kAnySize), width);
    EXPECT_TRUE(matches_at(s, 1e-5, {{0}, {1}, {64}, {133}}));
  }
}

TEST_P(SymbolicKernels, LongSumsMayBeShort) {
  Sketch s(device());
  s.output(s.input(DType::kI32, {s.symbol(1 << 22, kAnySize)}).sum({0}));
  EXPECT_EQ(s.count_kernels(), 2);
  EXPECT_TRUE(matches_at(s, 0, {{0}, {1}, {1 << 16}, {70001}}));
}

TEST_P(SymbolicKernels, PartsOfACatMayBeEmpty) {
  Sketch s(device());
  Expr past = s.symbol(7, kAnySize);
  Expr added = s.symbol(3, kAnySize);
  layers::grown_cache(s, DType::kBF16, 2, past, added);
  s.output(s.b.emit_one(prims::kCat, {Values{s.input(kF32, {3, past}), s.input(kF32, {3, added})}, 1}));
  EXPECT_TRUE(matches_at(s, 0, {{0, 0}, {0, 5}, {5, 0}, {9, 1}, {8, 16}}));
}

TEST_P(SymbolicKernels, TilesNeedNotDivideATranspose) {
  for (int fixed_side : {-1, 1, 2}) {
    Sketch s(device());
    Shape sizes = {2, s.symbol(512, kAnySize), s.symbol(512, kAnySize)};
    if (fixed_side > 0) sizes[fixed_side] = 96;
    Value x = ops::transpose(s.b, s.input(DType::kBF16, sizes), 1, 2);
    s.output(ops::copy(s.b, x, contiguous_strides(x.sizes())));
    EXPECT_TRUE(matches_at(s, 0, {{0, 0}, {1, 1}, {72, 136}, {131, 37}}));
  }
}

TEST_P(SymbolicKernels, NumbersAreReadAtEachLaunch) {
  Sketch s(device());
  Expr count = s.symbol(3, kAnyNumber);
  SymbolicFloat rate{s.symbol(std::bit_cast<int64_t>(0.1), kAnyNumber)};
  for (DType dtype : {DType::kBF16, kF32, DType::kF64}) s.output(s.input(dtype, {9}) * rate + count);
  for (DType dtype : {DType::kBool, DType::kU8, DType::kI64}) s.output(ops::full(s.b, {9}, count * 2, dtype, device()));
  auto bits = [](double number) { return std::bit_cast<int64_t>(number); };
  EXPECT_TRUE(matches_at(s, 0, {{0, bits(0.1)}, {-128, bits(-1e300)}, {(int64_t{1} << 40) + 1, bits(NAN)}}));
}

TEST(SymbolicCpuKernels, AnIndexIsCheckedAgainstThisCallsSize) {
  if (!cpu_compiler_available()) GTEST_SKIP() << "no C++ compiler";
  Sketch s;
  Expr size = s.symbol(9, kAnySize);
  Value index = s.b.emit_one(prims::kCheckIndex, {s.input(DType::kI64, {3, 1}, {0, 4, 5}), size, "IndexError"});
  s.output(s.b.emit_one(prims::kGather, {s.input(kF32, {size, 2048}), 0, ops::broadcast(s.b, index, {3, 2048})}));
  EXPECT_TRUE(matches_at(s, 0, {{6}}));
  for (int64_t too_small : {5, 0}) {
    s.numbers = {too_small};
    EXPECT_THROW(s.run(), KernelFault);
  }
}

TEST_P(SymbolicKernels, OffsetsMayExceed32Bits) {
  constexpr int64_t kFar = (int64_t{1} << 31) + 16;
  Elements elements(3 * 32);
  std::iota(elements.begin(), elements.end(), 1);
  for (bool is_symbolic : {false, true}) {
    Sketch s(device());
    Shape strides = {is_symbolic ? s.symbol(32) : kFar, 1};
    Term x = s.input({DType::kU8, device(), {3, 32}, strides}, elements);
    s.output(s.b.emit_one(prims::kCopy, {x + 1, strides}));
    for (int dim : {0, 1}) s.output(ops::reduce(s.b, prims::kAmax, x, {dim}, false));
    EXPECT_TRUE(matches_at(s, 0, {{32}, {kFar}, {kFar / 2 - 24}, {48}}));
  }
}

TEST_P(SymbolicKernels, LengthsMayExceed32Bits) {
  constexpr int64_t kLong = (int64_t{1} << 31) + 5;
  for (bool is_symbolic : {false, true}) {
    Sketch s(device());
    s.output(s.term(ops::positions(s.b, {is_symbolic ? s.symbol(1 << 24) : kLong}, 0, device())).sum({0}));
    s.numbers = {kLong};
    EXPECT_EQ(s.run()[0].at(0), (kLong - 1) / 2 * kLong);
  }
}

TEST_P(SymbolicKernels, DivisionsAreExactForLargeNumbers) {
  Sketch s(device());
  Expr side = s.symbol(100);
  Expr step = s.symbol(100);
  Value rows = ops::positions(s.b, {side, side}, 0, device());
  Term grid = s.term(rows) * side + ops::positions(s.b, {side, side}, 1, device());
  s.output(s.term(ops::slice(s.b, ops::reshape(s.b, grid, {side * side}), 0, 0, 96, step)) + 0);
  for (int64_t size : {10, 4096, 32769, 46000, 46341, 1000003, 1 << 30, INT32_MAX}) {
    s.numbers = {size, (size * size - 1) / 95};
    Elements found = s.run()[0];
    for (int64_t flat = 0; flat < 96; ++flat) ASSERT_EQ(found.at(flat), flat * s.numbers[1]) << size;
  }
}

FULMEN_ON_EACH_DEVICE(SymbolicKernels);

}  // namespace
}  // namespace fulmen::testing
