// Expressions with factors up to 2^62, against the same arithmetic in 128 bits.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <random>

#include "symbolic/assumptions.h"
#include "symbolic/bounds.h"
#include "symbolic/limits.h"

namespace fulmen {
namespace {

constexpr int kSymbols = 3;
constexpr int kPoints = 8;
constexpr Wide kLargestReference = Wide{1} << 120;

// An expression, and its true value at each point. Past `kLargestReference` that is not followed further.
struct Sample {
  Expr expr;
  std::array<std::optional<Wide>, kPoints> values;
};

enum Operation : uint8_t { kAdd, kSubtract, kMultiply, kDivide, kModulo };

std::optional<Wide> apply(Operation operation, Wide a, Wide b) {
  Wide result = 0;
  if (operation == kMultiply) {
    if (__builtin_mul_overflow(a, b, &result)) return std::nullopt;
  } else if (operation == kAdd || operation == kSubtract) {
    result = operation == kAdd ? a + b : a - b;
  } else {
    Wide remainder = (a % b + b) % b;
    result = operation == kModulo ? remainder : (a - remainder) / b;
  }
  return result > -kLargestReference && result < kLargestReference ? std::optional(result) : std::nullopt;
}

Sample apply(Operation operation, const Sample& a, const Sample& b) {
  Sample result{operation == kAdd        ? a.expr + b.expr
                : operation == kSubtract ? a.expr - b.expr
                : operation == kMultiply ? a.expr * b.expr
                : operation == kDivide   ? floor_div(a.expr, b.expr)
                                         : floor_mod(a.expr, b.expr)};
  for (int point = 0; point < kPoints; ++point) {
    if (a.values[point] && b.values[point]) result.values[point] = apply(operation, *a.values[point], *b.values[point]);
  }
  return result;
}

Sample constant(int64_t value) {
  Sample sample{value};
  sample.values.fill(value);
  return sample;
}

class Sampler {
 public:
  // The first point is the call that the assumptions are about. The last symbol is positive.
  explicit Sampler(unsigned seed) : random_(seed), most_bits_(std::array{12, 24, 40, 62}[seed % 4]) {
    points.fill(Numbers(kSymbols));
    for (int index = 0; index < kSymbols; ++index) {
      bool is_signed = index + 1 < kSymbols && below(3) == 0;
      int64_t limit = size() + 1;
      Range range{is_signed ? -limit : int64_t{index + 1 == kSymbols}, limit};
      Sample& symbol = symbols_.emplace_back();
      for (int point = 0; point < kPoints; ++point) {
        int64_t value = std::min(size(), limit) * (is_signed && below(2) == 0 ? -1 : 1);
        if (below(4) == 0) value = below(2) == 0 ? range.low : range.high;
        if (point > 0 && below(3) == 0) value = points[0][index];
        symbol.values[point] = points[point][index] = value;
      }
      if (below(2) == 0) range = {is_signed ? -kUnbounded : range.low, kUnbounded};
      symbol.expr = assumptions.new_symbol(points[0][index], range);
    }
  }

  Sample sample(int depth) {
    if (depth == 0) return symbols_[below(kSymbols)];
    Sample a = sample(depth - 1);
    Sample k = constant(size() * (below(5) == 0 ? -1 : 1));
    switch (below(9)) {
      case 0:
        return apply(kAdd, a, k);
      case 1:
        return apply(kSubtract, apply(kMultiply, a, k), sample(below(depth)));
      case 2:
        return apply(kMultiply, a, sample(below(2) * (depth - 1)));
      case 3:
        return apply(kDivide, a, below(4) == 0 ? symbols_.back() : k);
      case 4:
        return apply(kModulo, a, below(4) == 0 ? symbols_.back() : k);
      case 5:
      case 6:  // A step of a congruential generator.
        return apply(kModulo, apply(kAdd, apply(kMultiply, a, k), constant(below(8))), modulus_);
      default: {  // A reshape of a transpose.
        Sample rows = below(2) == 0 ? modulus_ : constant(2 + below(5));
        return apply(kAdd, apply(kMultiply, apply(kModulo, a, rows), k), apply(kDivide, a, rows));
      }
    }
  }

  int below(int count) { return static_cast<int>(random_() % count); }

  Assumptions assumptions;
  std::array<Numbers, kPoints> points;

 private:
  // Positive, of any length, and often next to a power of two.
  int64_t size() {
    int64_t power = int64_t{1} << (1 + below(most_bits_));
    return std::array{power, power - 1, power / 2 + 1, 1 + static_cast<int64_t>(random_() % power)}[below(4)];
  }

  std::mt19937_64 random_;
  int most_bits_;
  Sample modulus_ = constant(size());
  std::vector<Sample> symbols_;
};

bool fits(Wide value) { return value == static_cast<int64_t>(value); }

void check_at(const Expr& expr, const Numbers& numbers, Wide expected) {
  Range range = expr.range();
  EXPECT_TRUE(range.low <= expected || range.low == -kUnbounded);
  EXPECT_TRUE(range.high >= expected || range.high == kUnbounded);
  EXPECT_TRUE(expected >= 0 || !is_never_negative(expr));
  std::optional<int64_t> found = try_evaluate(expr, numbers);
  EXPECT_TRUE(!found || *found == expected);
  for (int64_t bound : {magnitude(expr), magnitude(expr, numbers)}) {
    EXPECT_TRUE(bound == kUnbounded || (found && -bound <= expected && expected <= bound));
  }
  auto pinned = [&](const Expr& symbol) { return numbers[symbol_index(symbol)]; };
  std::optional<Expr> folded = attempt([&] { return substitute(expr, pinned); });
  EXPECT_TRUE(!folded || folded->value() == expected);
}

TEST(LargeNumbers, AnExpressionIsExactOrRefused) {
  int evaluated = 0;
  int refused = 0;
  for (unsigned seed = 0; seed < 6000 && !HasFailure(); ++seed) {
    Sampler sampler(seed);
    try {
      Sample sample = sampler.sample(1 + sampler.below(6));
      SCOPED_TRACE(cat("seed ", seed, ": ", sample.expr));
      for (int point = 0; point < kPoints; ++point) {
        if (!sample.values[point]) continue;
        check_at(sample.expr, sampler.points[point], *sample.values[point]);
        evaluated += static_cast<int>(try_evaluate(sample.expr, sampler.points[point]).has_value());
      }
    } catch (const Inexpressible&) {
      ++refused;
    }
  }
  EXPECT_GT(evaluated, 30000);
  EXPECT_GT(refused, 0);
}

TEST(LargeNumbers, EveryAnswerFollowsFromTheConditions) {
  int admitted = 0;
  for (unsigned seed = 0; seed < 4000 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Sampler sampler(seed);
    Assumptions::Scope scope(&sampler.assumptions);
    bool asks_less = seed % 3 == 0;
    Sample a;
    Sample b;
    bool answer = false;
    try {
      a = sampler.sample(1 + sampler.below(4));
      b = sampler.sample(sampler.below(3));
      if (!a.values[0] || !b.values[0] || !fits(*a.values[0]) || !fits(*b.values[0])) continue;
      if (sampler.below(2) == 0) b = constant(static_cast<int64_t>(*a.values[0]));
      answer = asks_less ? a.expr < b.expr : decide_equal(a.expr, b.expr);
    } catch (const Inexpressible&) {
      continue;
    }
    std::vector<Condition> conditions = sampler.assumptions.take_conditions();
    for (int point = 0; point < kPoints; ++point) {
      Numbers numbers = sampler.points[point];
      bool is_admitted = std::ranges::all_of(conditions, [&](const Condition& x) { return x.check(numbers); });
      EXPECT_TRUE(is_admitted || point > 0) << cat(a.expr, " and ", b.expr);
      if (!is_admitted || !a.values[point] || !b.values[point]) continue;
      ++admitted;
      EXPECT_EQ(asks_less ? a.values[point] < b.values[point] : a.values[point] == b.values[point], answer)
          << cat(a.expr, " and ", b.expr);
    }
  }
  EXPECT_GT(admitted, 10000);
}

TEST(LargeNumbers, EvaluationRefusesWhatDoesNotFit) {
  Expr n = Expr::symbol(0, {-kUnbounded, kUnbounded}, 0);
  EXPECT_THROW(evaluate(n * n, Numbers{int64_t{1} << 32}), Inexpressible);
  EXPECT_THROW(n * kUnbounded * 2, Inexpressible);
  EXPECT_THROW(floor_div(Expr(INT64_MIN), -1), Inexpressible);
  EXPECT_EQ(evaluate(floor_mod(n * n, 1000), Numbers{(int64_t{1} << 32) + 1}), 209);
}

TEST(LargeNumbers, AFormulaThatKeepsDoublingIsRefused) {
  auto shuffle = [] {
    Expr i = Expr::variable("i", {0, 209});
    for (int step = 0; step < 100; ++step) i = floor_mod(i, 4) * 35 + floor_div(i, 6);
  };
  EXPECT_THROW(shuffle(), Inexpressible);
}

}  // namespace
}  // namespace fulmen
