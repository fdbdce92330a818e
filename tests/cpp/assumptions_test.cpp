#include "symbolic/assumptions.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <bit>
#include <random>

#include "base/text.h"
#include "symbolic/polynomial.h"

namespace fulmen {
namespace {

bool meets(const std::vector<Condition>& conditions, Numbers& numbers) {
  return std::ranges::all_of(conditions, [&](const Condition& condition) { return condition.check(numbers); });
}

class Symbols : public testing::Test {
 protected:
  Expr size(int64_t value) { return assumptions.new_symbol(value, {2, kUnbounded}); }
  Expr count(int64_t value) { return assumptions.new_symbol(value, {0, kUnbounded}); }
  Expr integer(int64_t value) { return assumptions.new_symbol(value, {-kUnbounded, kUnbounded}); }

  bool admits(Numbers numbers) {
    std::ranges::copy(assumptions.take_conditions(), std::back_inserter(conditions));
    return meets(conditions, numbers);
  }

  Assumptions assumptions;
  Assumptions::Scope scope{&assumptions};
  std::vector<Condition> conditions;
};

TEST_F(Symbols, EqualProductsTieTheirFactorsInPairs) {
  std::vector<Expr> sizes = {size(4), size(4), size(4), size(4)};
  EXPECT_TRUE(decide_equal(sizes[0] * (sizes[1] - 1), sizes[2] * (sizes[3] - 1)));
  EXPECT_TRUE(admits({3, 9, 3, 9}));
}

TEST_F(Symbols, AFactorThatMayBeZeroIsNotPinned) {
  Expr tokens = count(5);
  EXPECT_TRUE(decide_equal(tokens * size(8), tokens * 8));
  EXPECT_TRUE(admits({0, 8}));
  EXPECT_FALSE(admits({5, 9}));
}

TEST_F(Symbols, DivisibilityBySymbolsPinsNothing) {
  Expr total = size(12);
  Expr rows = size(3);
  EXPECT_TRUE(decide_equal(floor_div(total, rows) * rows, total));
  EXPECT_TRUE(admits({35, 5}));
  EXPECT_FALSE(admits({36, 5}));
}

TEST_F(Symbols, APaddedSizeIsAMultipleAndLosesItsPaddingAgain) {
  Expr length = size(37);
  Expr padding = floor_mod(16 - floor_mod(length, 16), 16);
  Expr padded = length + padding;
  EXPECT_TRUE(floor_div(padded, 16) * 16 == padded);
  EXPECT_TRUE(padded - padding == length);
  EXPECT_TRUE(length - floor_mod(length, 16) == floor_div(length, 16) * 16);
  EXPECT_TRUE(assumptions.take_conditions().empty());
}

TEST_F(Symbols, AKnownQuotientLeavesTheRemainderFree) {
  EXPECT_TRUE(decide_equal(floor_div(size(37) + 15, 16), 3));
  for (int64_t length = 2; length < 70; ++length) EXPECT_EQ(admits({length}), length > 32 && length <= 48) << length;
}

TEST_F(Symbols, AKnownQuotientOutlastsATie) {
  Expr other = size(37);
  Expr length = size(37);
  EXPECT_TRUE(decide_equal(floor_div(length, 16), 2));
  EXPECT_TRUE(decide_equal(length, other));
  EXPECT_TRUE(floor_div(length, 16) == 2);
  EXPECT_TRUE(admits({40, 40}));
}

TEST_F(Symbols, ComparesWithTheEndsOfInt64) {
  Expr length = size(7);
  EXPECT_TRUE(length - 1 < INT64_MAX);
  EXPECT_FALSE(length + 1 < INT64_MIN);
  EXPECT_FALSE(decide_equal(length - 1, INT64_MAX));
  EXPECT_TRUE(admits({9}));
}

TEST_F(Symbols, PinsTheBitsOfAnyFloat) {
  Numbers all;
  for (double value : {-0.0, 2.0, -3.5, 1e300, 0.0}) {
    all.push_back(std::bit_cast<int64_t>(value));
    EXPECT_EQ(integer(all.back()).value(), all.back());
  }
  EXPECT_TRUE(admits(all));
  all[0] = 0;
  EXPECT_FALSE(admits(all));
}

TEST_F(Symbols, StridesAreOrderedByTheirFactors) {
  Expr inner = size(5) - size(4);
  EXPECT_TRUE(stride_less(inner, inner * count(0)));
  EXPECT_FALSE(stride_less(inner, 1));
  EXPECT_TRUE(assumptions.take_conditions().empty());
}

TEST_F(Symbols, DividesPolynomials) {
  Expr a = size(3) - 1;
  Expr b = size(5) * 2 + a;
  EXPECT_EQ(polynomial_quotient(a * b * b, b), a * b);
  EXPECT_EQ(polynomial_quotient(a * b + 1, b), std::nullopt);
  EXPECT_EQ(polynomial_quotient(a, 0), std::nullopt);
}

class RandomQuestions {
 public:
  explicit RandomQuestions(int seed) : random_(seed) {
    for (int64_t least : kLeast) symbols_.push_back(assumptions_.new_symbol(draw(least), {least, kUnbounded}));
  }

  void ask() {
    Assumptions::Scope scope(&assumptions_);
    Expr a = expression(2);
    Expr b = expression(2);
    int kind = pick(3);
    if (kind == 0) {
      answers_.push_back({a, b, false, a < b});
      return;
    }
    if (kind == 1) b = b + current_value(a - b);
    answers_.push_back({a, b, true, decide_equal(a, b)});
    EXPECT_EQ(simplified(a - b) == 0, answers_.back().is_true) << cat(a, " and ", b);
  }

  // Gives how many other calls met the conditions.
  int check_answers() {
    std::vector<Condition> conditions = assumptions_.take_conditions();
    Numbers traced = assumptions_.numbers();
    EXPECT_TRUE(meets(conditions, traced));
    int admitted = 0;
    for (int attempt = 0; attempt < 60; ++attempt) {
      Numbers numbers(traced.begin(), traced.begin() + std::ssize(kLeast));
      for (size_t i = 0; attempt > 0 && i < numbers.size(); ++i) numbers[i] = pick(2) ? numbers[i] : draw(kLeast[i]);
      if (!meets(conditions, numbers)) continue;
      admitted += static_cast<int>(numbers != traced);
      for (const auto& [a, b, is_equality, is_true] : answers_) {
        int64_t left = evaluate(a, numbers);
        int64_t right = evaluate(b, numbers);
        EXPECT_EQ(is_equality ? left == right : left < right, is_true) << cat(a, " and ", b);
        EXPECT_EQ(evaluate(assumptions_.simplified(a), numbers), left) << cat(a);
      }
    }
    return admitted;
  }

 private:
  struct Answer {
    Expr a, b;
    bool is_equality, is_true;
  };
  static constexpr std::array<int64_t, 4> kLeast = {2, 2, 0, -3};

  int pick(int count) { return static_cast<int>(random_() % count); }
  int64_t draw(int64_t least) { return least + pick(7); }

  Expr expression(int depth) {
    if (depth == 0 || pick(4) == 0) return pick(4) == 0 ? Expr(pick(9) - 2) : symbols_[pick(4)];
    Expr left = expression(depth - 1);
    Expr divisor = pick(3) == 0 ? symbols_[pick(2)] : Expr(2 + pick(3));
    int kind = pick(5);
    if (kind < 2) return kind == 0 ? floor_div(left, divisor) : floor_mod(left, divisor);
    Expr right = expression(depth - 1);
    return kind == 2 ? left + right : kind == 3 ? left - right : left * right;
  }

  std::mt19937 random_;
  Assumptions assumptions_;
  std::vector<Expr> symbols_;
  std::vector<Answer> answers_;
};

TEST(Assumptions, EveryAnswerFollowsFromTheConditions) {
  int admitted = 0;
  for (int seed = 0; seed < 1500; ++seed) {
    SCOPED_TRACE(seed);
    RandomQuestions questions(seed);
    for (int count = 1 + seed % 6; count > 0; --count) questions.ask();
    admitted += questions.check_answers();
  }
  EXPECT_GT(admitted, 10000);
}

}  // namespace
}  // namespace fulmen
