#include <algorithm>
#include <bit>
#include <cmath>

#include "kernel_harness.h"

namespace fulmen::testing {
namespace {

using ops::Term;
using namespace prims;  // NOLINT(google-build-using-namespace)

constexpr DType kF32 = DType::kF32;
constexpr DType kF64 = DType::kF64;

// Short enough for a kernel to take every function on doubles.
constexpr int kRandomDraws = 600;

Elements edge_cases() {
  Elements numbers;
  for (Number size : Elements{
           0,         INFINITY,       NAN,   1,       2,     3,    0.5,   1.5,    1000,   0x1p24 - 1, 0x1p24, 0x1p-149,
           0x1p-1074, 0x1.FFFFFEp127, 1e308, 88.7228, 88.73, 89.4, 103.9, 127.99, 709.78, 710.4,      745.1}) {
    numbers.insert(numbers.end(), {size, -size});
  }
  return numbers;
}

// Values of every size, and many of them where functions bend.
Elements interesting_numbers(DType dtype) {
  Elements numbers = edge_cases();
  numbers.insert(numbers.end(), {0x1.47D0FEp34, 0x1.F37C8Ap95});  // Floats very near to a zero of the cosine.
  std::mt19937_64 random(0);
  std::uniform_real_distribution<double> unit(-1, 1);
  for (int count = 0; count < (dtype == kF32 ? 8 : 1) * kRandomDraws; ++count) {
    uint64_t bits = random();
    numbers.push_back(dtype == kF32 ? std::bit_cast<float>(static_cast<uint32_t>(bits)) : std::bit_cast<double>(bits));
    numbers.push_back(1 + std::ldexp(unit(random), -count % 40));
    for (double scale : {1.5, 6.0, 150.0, 1100.0}) numbers.push_back(unit(random) * scale);
  }
  return numbers;
}

// In units of the last place. A wrong NaN, infinity or sign of zero counts as infinitely far.
Number distance(Number found, Number expected, DType dtype) {
  if (std::isnan(found) || std::isnan(expected)) return std::isnan(found) && std::isnan(expected) ? 0 : INFINITY;
  if (std::signbit(found) != std::signbit(expected)) return INFINITY;
  if (found == expected) return 0;
  if (std::isinf(expected)) return INFINITY;
  auto [fraction_bits, least] = dtype == kF32 ? std::pair(23, -126) : std::pair(52, -1022);
  int exponent = expected == 0 ? least : std::max(std::ilogb(expected), least);
  return std::ldexp(std::abs(found - expected), fraction_bits - exponent);
}

class KernelMath : public OnEachDevice {
 protected:
  static ::testing::AssertionResult is_within(Number units, const OpInfo& function, DType dtype, const Elements& first,
                                              const Elements& second = {}) {
    Sketch s(device());
    Term x = s.input(dtype, {std::ssize(first)}, first);
    s.output(second.empty() ? x(function) : x(function, s.input(dtype, {std::ssize(second)}, second)));
    if (s.count_kernels() != 1) return ::testing::AssertionFailure() << function.name << " is not one kernel";
    Elements found = s.run()[0];
    Elements expected = s.run_reference()[0];
    for (size_t flat = 0; flat < first.size(); ++flat) {
      if (distance(found[flat], expected[flat], dtype) <= units) continue;
      return ::testing::AssertionFailure()
             << function.name << " of " << first[flat] << (second.empty() ? "" : cat(" and ", second[flat])) << " is "
             << found[flat] << ", not " << expected[flat] << ", with " << item_size(dtype) << " bytes";
    }
    return ::testing::AssertionSuccess();
  }
};

TEST_P(KernelMath, FunctionsAreAccurateEverywhere) {
  for (DType dtype : {kF32, kF64}) {
    for (const OpInfo* function :
         {&kExp, &kExp2, &kExpm1, &kLog,  &kLog2, &kLog10, &kLog1p, &kSqrt, &kRsqrt, &kErf,   &kErfc,  &kSin,
          &kCos, &kTan,  &kAsin,  &kAcos, &kAtan, &kSinh,  &kCosh,  &kTanh, &kAsinh, &kAcosh, &kAtanh, &kRound}) {
      EXPECT_TRUE(is_within(4, *function, dtype, interesting_numbers(dtype)));
    }
  }
}

TEST_P(KernelMath, FunctionsOfTwoNumbersAreAccurateEverywhere) {
  Elements firsts;
  Elements seconds;
  for (Number first : edge_cases()) {
    for (Number second : edge_cases()) {
      firsts.push_back(first);
      seconds.push_back(second);
    }
  }
  for (DType dtype : {kF32, kF64}) {
    Elements numbers = interesting_numbers(dtype);
    Elements shuffled = numbers;
    std::shuffle(shuffled.begin(), shuffled.end(), std::mt19937(1));
    for (auto [function, units] : {std::pair(&kAtan2, 4), std::pair(&kPow, 4), std::pair(&kFmod, 0)}) {
      EXPECT_TRUE(is_within(units, *function, dtype, firsts, seconds));
      EXPECT_TRUE(is_within(units, *function, dtype, numbers, shuffled));
    }
  }
}

// Programs truncate these results to count digits or to make indices.
TEST_P(KernelMath, WholePowersAndTheirLogarithmsAreExact) {
  if (device().is_cuda()) GTEST_SKIP() << "a GPU's functions are CUDA's own, as in eager";
  Elements bases;
  Elements exponents;
  for (int base = -300; base <= 300; ++base) {
    for (int exponent = 0; exponent <= 24 && std::pow(std::abs(base), exponent) <= 0x1p24; ++exponent) {
      bases.push_back(base);
      exponents.push_back(exponent);
    }
  }
  EXPECT_TRUE(is_within(0, kPow, kF32, bases, exponents));
  for (auto [dtype, highest] : {std::pair(kF32, 37), std::pair(kF64, 307)}) {
    Elements wholes;
    Elements twos;
    Elements tens;
    for (int exponent = -highest; exponent <= highest; ++exponent) {
      wholes.push_back(exponent);
      twos.push_back(std::pow(Number{2}, exponent));
      tens.push_back(std::pow(Number{10}, exponent));
    }
    EXPECT_TRUE(is_within(0, kExp2, dtype, wholes));
    EXPECT_TRUE(is_within(0, kLog2, dtype, twos));
    EXPECT_TRUE(is_within(0, kLog10, dtype, tens));
    for (const OpInfo* angle : {&kAsin, &kAcos, &kAtan}) EXPECT_TRUE(is_within(0, *angle, dtype, {-1, 0, 1}));
  }
}

TEST_P(KernelMath, HalvesRoundToNearestEven) {
  Elements numbers = interesting_numbers(kF32);
  for (int exponent = -27; exponent <= 16; ++exponent) {
    for (int step : {1, 3, 8, 24, 2047}) numbers.push_back(std::ldexp(1 + step / 2048.0, exponent));
  }
  Sketch s(device());
  Term x = s.input(kF32, {std::ssize(numbers)}, numbers);
  for (DType half : {DType::kF16, DType::kBF16}) {
    s.output(x.to(half));
    s.output(s.input(half, {std::ssize(numbers)}, numbers).wide());
  }
  std::vector<Elements> found = s.run();
  std::vector<Elements> expected = s.run_reference();
  for (size_t which = 0; which < found.size(); ++which) {
    for (size_t flat = 0; flat < numbers.size(); ++flat) {
      ASSERT_EQ(distance(found[which][flat], expected[which][flat], kF32), 0) << which << ": " << numbers[flat];
    }
  }
}

FULMEN_ON_EACH_DEVICE(KernelMath);

}  // namespace
}  // namespace fulmen::testing
