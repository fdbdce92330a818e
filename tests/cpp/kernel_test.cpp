#include "runtime/kernel.h"

#include <cmath>

#include "kernel_layers.h"

namespace fulmen::testing {
namespace {

using ops::Term;

constexpr DType kF32 = DType::kF32;

class Kernels : public OnEachDevice {
 protected:
  template <class Layer, class... Arguments>
  static ::testing::AssertionResult is_right(double tolerance, Layer layer, const Arguments&... arguments) {
    Sketch sketch(device());
    layer(sketch, arguments...);
    return sketch.matches_reference(tolerance);
  }
};

TEST_P(Kernels, IntegersWrap) {
  Sketch s(device());
  for (DType dtype : {DType::kU8, DType::kI8, DType::kI32, DType::kI64}) {
    Number top = std::ldexp(Number{1}, 8 * item_size(dtype) - 1);
    Term x = s.input(dtype, {5}, {top - 1, -top, -1, 0, 77});
    for (const Term& y : {x + 1 > x, x * x, -x, x(prims::kAbs), x(prims::kPow, 13), ~x, x.sum({0})}) s.output(y);
  }
  EXPECT_TRUE(s.matches_reference());
}

TEST_P(Kernels, ExtremaOfNegatedIntegersKeepTheSign) {
  Sketch s(device());
  for (DType dtype : {DType::kI8, DType::kI16, DType::kI32}) {
    auto negated = [&] { return -s.input(dtype, {12, 8}); };
    for (const OpInfo* op : {&prims::kAmax, &prims::kAmin}) s.output(ops::reduce(s.b, *op, negated(), {1}, false));
    s.output(negated()(prims::kMaximum, negated())(prims::kMaximum, negated()));
    Term largest = negated();
    for (int count = 0; count < 4; ++count) {
      Term next = negated();
      largest.value = ops::where(largest > next, largest, next);
    }
    s.output(largest);
  }
  EXPECT_TRUE(s.matches_reference());
}

TEST_P(Kernels, ProductsAreRoundedBeforeTheyAreSubtracted) {
  Sketch s(device());
  Term x = s.input(kF32, {64, 100});
  Term scaled = x * 1234.567;
  s.output(scaled - s.term(ops::reduce(s.b, prims::kAmax, scaled, {1}, true)));
  EXPECT_TRUE(s.matches_reference());
}

TEST_P(Kernels, ExtremaPropagateNan) {
  Elements numbers(300, 1);
  numbers[17] = numbers[299] = NAN;
  Sketch s(device());
  Term x = s.input(kF32, {3, 100}, numbers);
  for (int dim : {0, 1}) {
    for (const OpInfo* op : {&prims::kAmax, &prims::kAmin}) s.output(ops::reduce(s.b, *op, x, {dim}, false));
  }
  s.output(x(prims::kMaximum, 2));
  s.output(ops::apply(s.b, prims::kMinimum, {0, x}));
  EXPECT_TRUE(s.matches_reference());
}

TEST_P(Kernels, LongSumsAreAccurate) {
  constexpr int64_t kPrime = 1048583;
  for (const Shape& sizes : {Shape{kPrime}, Shape{kPrime / 3 + 1, 3}}) {
    Sketch s(device());
    s.output(s.input(kF32, sizes, Elements(product(sizes).value(), 0.1F)).sum({0}));
    EXPECT_TRUE(s.matches_reference(1e-6));
    EXPECT_GT(s.count_kernels(), 1);
  }
}

TEST_P(Kernels, LayersMatchTheReference) {
  EXPECT_TRUE(is_right(1e-6, layers::softmax, kF32, Shape{33, 1000}, 1));
  EXPECT_TRUE(is_right(1e-6, layers::softmax, kF32, Shape{3, 50257}, 1));
  EXPECT_TRUE(is_right(1e-6, layers::softmax, kF32, Shape{5, 77, 300}, 1));
  EXPECT_TRUE(is_right(1e-14, layers::softmax, DType::kF64, Shape{100, 5}, 1));
  EXPECT_TRUE(is_right(1e-2, layers::residual_rms_norm, DType::kBF16, 14, 2048));
  EXPECT_TRUE(is_right(1e-3, layers::residual_layer_norm, DType::kF16, 37, 768));
  EXPECT_TRUE(is_right(0, layers::rotary, DType::kBF16, 2, 9, 3, 64));
  EXPECT_TRUE(is_right(1e-6, layers::gelu, kF32, Shape{1031}));
  EXPECT_TRUE(is_right(1e-2, layers::swiglu_backward, DType::kBF16, Shape{5, 512}));
  EXPECT_TRUE(is_right(1e-6, layers::cross_entropy, DType::kBF16, 5, 40000));
  EXPECT_TRUE(is_right(1e-2, layers::cross_entropy_backward, DType::kBF16, 5, 1002));
}

TEST_P(Kernels, FoldedRowsMatchTheReference) {
  EXPECT_TRUE(is_right(1e-5, layers::rms_norm_backward, kF32, 6, 40));
  EXPECT_TRUE(is_right(1e-5, layers::rms_norm_backward, kF32, device().is_cuda() ? 4096 : 512, 768));
}

TEST_P(Kernels, TiledTransposesMatchTheReference) {
  for (const Shape& sizes : {Shape{256, 512}, Shape{3, 96, 14, 20}}) {
    Sketch s(device());
    Value x = ops::transpose(s.b, s.input(DType::kBF16, sizes), sizes.size() == 2 ? 0 : 1,
                             static_cast<int>(sizes.size()) - 1);
    s.output(s.input(DType::kBF16, x.sizes()) + x);
    EXPECT_TRUE(s.matches_reference());
  }
}

TEST_P(Kernels, LongSumsOfExponentialsHandleInfinitiesAndNan) {
  constexpr int64_t kWidth = 40000;
  Elements numbers(5 * kWidth, -INFINITY);
  numbers[kWidth + 777] = -1000;
  for (int64_t flat = 2 * kWidth; flat < 5 * kWidth; ++flat) numbers[flat] = static_cast<Number>(flat % kWidth) / 64;
  numbers[3 * kWidth + 5] = INFINITY;
  numbers[4 * kWidth + 5] = NAN;
  Sketch s(device());
  Term x = s.input(kF32, {5, kWidth}, numbers);
  s.output((x - ops::reduce(s.b, prims::kAmax, x, {1}, true))(prims::kExp).sum({1}));
  EXPECT_TRUE(s.matches_reference(1e-6));
}

TEST_P(Kernels, IndicesMayExceed32Bits) {
  constexpr int64_t kSide = 1000003;
  constexpr int64_t kStep = 5000000011;
  Sketch s(device());
  Term rows = s.term(ops::positions(s.b, {kSide, kSide}, 0, device()));
  Term grid = rows * kSide + ops::positions(s.b, {kSide, kSide}, 1, device());
  s.output(s.term(ops::slice(s.b, ops::reshape(s.b, grid, {kSide * kSide}), 0, 7, 96, kStep)) - 7);
  Elements found = s.run()[0];
  for (int64_t flat = 0; flat < 96; ++flat) EXPECT_EQ(found.at(flat), flat * kStep);
}

TEST_P(Kernels, ABadIndexFailsEvenIfItsElementIsNotUsed) {
  for (int64_t used : {3, 1}) {
    Sketch s(device());
    Value index = s.b.emit_one(prims::kCheckIndex, {s.input(DType::kI64, {3}, {0, 4, 5}), 5, "IndexError"});
    Value picked = s.b.emit_one(prims::kGather, {s.input(kF32, {5}), 0, index});
    s.output(s.term(ops::slice(s.b, picked, 0, 0, used)) + 1);
    if (device().is_cuda()) {
      // A device assertion ends the context, so it needs a process of its own.
      GTEST_FLAG_SET(death_test_style, "threadsafe");
      EXPECT_DEATH([&]() noexcept { s.run(); }(), "index out of range");
      continue;
    }
    try {
      s.run();
      ADD_FAILURE() << "nothing was raised";
    } catch (const KernelFault& fault) {
      EXPECT_EQ(fault.exception, "IndexError");
    }
  }
}

FULMEN_ON_EACH_DEVICE(Kernels);

TEST(CpuKernels, PartsShorterThanAVectorAreNotReadPastTheirEnds) {
  if (!cpu_compiler_available()) GTEST_SKIP() << "no C++ compiler";
  Sketch s;
  Term part = s.input(DType::kI32, {5});
  Term twice = s.term(s.b.emit_one(prims::kCat, {Values{part, part}, 0}));
  Term x = twice + s.input(DType::kI32, {10});
  for (int stage = 0; stage < 6; ++stage) x.value = ops::where(x < x.sum({0}), x, twice) * 3;
  s.output(x.sum({0}));
  for (int placement = 0; placement < 8; ++placement) EXPECT_TRUE(s.matches_reference());
}

}  // namespace
}  // namespace fulmen::testing
