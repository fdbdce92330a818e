#include "symbolic/expr.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <random>

#include "base/error.h"
#include "symbolic/atom.h"
#include "symbolic/bounds.h"

namespace fulmen {
namespace {

using Point = std::array<int64_t, 3>;

int64_t floored_quotient(int64_t a, int64_t b) { return (a - ((a % b) + b) % b) / b; }

// An expression beside plain arithmetic for the same thing.
struct Sample {
  Expr expr;
  std::function<int64_t(const Point&)> value;
};

class Sampler {
 public:
  explicit Sampler(unsigned seed) : random_(seed) {
    for (Range& range : ranges) {
      range.low = pick({0, 0, 0, 1, -5, 8});
      range.high = range.low + pick({1, 3, 7, 11, 23, 63});
    }
    ranges[2] = {1, 4};
  }

  Sample sample(int depth) {
    if (depth == 0) {
      int64_t which = pick({0, 1, 2});
      return {Expr::variable(cat("x", which), ranges[which]), [=](const Point& point) { return point[which]; }};
    }
    auto [a, f] = sample(depth - 1);
    int64_t k = pick({2, 3, 4, 6, 8, 12, 16, 24, -1, -4});
    switch (pick({0, 1, 2, 3, 3, 4, 4, 5, 6, 7, 8})) {
      case 0:
        return {a + k, [f = f, k](const Point& p) { return f(p) + k; }};
      case 1:
      case 2: {
        auto [b, g] = sample(static_cast<int>(pick({0, depth - 1})));
        return {a * k + b, [f = f, g = g, k](const Point& p) { return f(p) * k + g(p); }};
      }
      case 3:
        return {floor_div(a, k), [f = f, k](const Point& p) { return floored_quotient(f(p), k); }};
      case 4:
        return {floor_mod(a, k), [f = f, k](const Point& p) { return f(p) - floored_quotient(f(p), k) * k; }};
      case 5:
        return {floor_mod(floor_div(a, k), 3) * k + floor_mod(a, k),
                [f = f, k](const Point& p) { return f(p) - floored_quotient(floored_quotient(f(p), k), 3) * 3 * k; }};
      case 6: {
        auto [b, g] = sample(0);
        return {a * (b + 1), [f = f, g = g](const Point& p) { return f(p) * (g(p) + 1); }};
      }
      case 7:
        return {floor_div(a, Expr::variable("x2", ranges[2])),
                [f = f](const Point& p) { return floored_quotient(f(p), p[2]); }};
      default:
        return {floor_div(a, k) * k + floor_mod(a, k), f};
    }
  }

  Point point() {
    Point point{};
    for (size_t i = 0; i < point.size(); ++i) {
      point[i] = std::uniform_int_distribution<int64_t>(ranges[i].low, ranges[i].high)(random_);
    }
    return point;
  }

  std::array<Range, 3> ranges{};

 private:
  int64_t pick(std::initializer_list<int64_t> choices) { return choices.begin()[random_() % choices.size()]; }

  std::mt19937 random_;
};

TEST(Expr, SimplifyingKeepsValuesAndRangesHoldThem) {
  for (unsigned seed = 0; seed < 1500; ++seed) {
    Sampler sampler(seed);
    Sample sample = sampler.sample(static_cast<int>(2 + seed % 5));
    for (int trial = 0; trial < 12; ++trial) {
      Point point = sampler.point();
      Expr found =
          substitute(sample.expr, [&](const Expr& variable) { return point[as_atom(variable)->name[1] - '0']; });
      int64_t expected = sample.value(point);
      ASSERT_EQ(found.value(), expected) << "seed " << seed << ": " << cat(sample.expr);
      ASSERT_GE(expected, sample.expr.range().low) << "seed " << seed;
      ASSERT_LE(expected, sample.expr.range().high) << "seed " << seed;
    }
  }
}

TEST(Expr, DigitsJoinAgain) {
  Expr i = Expr::variable("i", {0, 4 * 6 * 8 - 1});
  Expr middle = floor_mod(floor_div(i, 8), 6);
  EXPECT_EQ(floor_div(i, 48) * 48 + middle * 8 + floor_mod(i, 8), i);
  EXPECT_EQ(floor_mod(i, 8) + middle * 8 + floor_div(i, 48) * 48, i);
  EXPECT_EQ(middle * 8 + floor_mod(i, 8), floor_mod(i, 48));
}

TEST(Expr, ALaneComesOutOfADivision) {
  Expr chunk = Expr::variable("c", {0, 99});
  Expr lane = Expr::variable("l", {0, 7});
  EXPECT_EQ(floor_mod(chunk * 8 + lane, 64), floor_mod(chunk, 8) * 8 + lane);
  EXPECT_EQ(floor_div(chunk * 8 + lane, 64), floor_div(chunk, 8));
}

TEST(Expr, SymbolicSizesCancel) {
  Expr batch = Expr::variable("b", {1, kUnbounded});
  Expr length = Expr::variable("s", {2, kUnbounded});
  EXPECT_EQ(floor_div(length * batch * 4, batch), length * 4);
  EXPECT_EQ(floor_mod(batch * length, length), 0);
  EXPECT_EQ((length + 1) * batch, batch + batch * length);
  EXPECT_TRUE(length * batch > 1);
  EXPECT_THROW((void)(length < batch), InternalError);
}

TEST(Expr, DigitsMayHaveSymbolicBases) {
  Expr s0 = Expr::symbol(0, {2, kUnbounded}, 5);
  Expr s1 = Expr::symbol(1, {2, kUnbounded}, 7);
  for (const Expr& base : {s1, s1 - 1, s1 + 1, s0 + s1, s1 - s0, floor_div(s1, 2), s0 * (s1 + 1) * 4}) {
    SCOPED_TRACE(cat(base));
    Expr i = index_variable("i", s0);
    Expr j = index_variable("j", base);
    EXPECT_EQ(floor_div(i * base + j, base), i);
    EXPECT_EQ(floor_mod(i * base + j, base), j);
    EXPECT_EQ(floor_div(i * base + j, base * 3), floor_div(i, 3));
    Expr flat = index_variable("k", s0 * base * 768);
    Expr row = floor_div(flat, 768);
    EXPECT_EQ((floor_div(row, base) * base + floor_mod(row, base)) * 768 + floor_mod(flat, 768), flat);
    EXPECT_EQ(floor_mod(flat, 768) + floor_mod(row, base) * 768 + floor_div(row, base) * base * 768, flat);
  }
}

// Takes a number apart by random sizes and puts it together by others, as a chain of views does.
TEST(Expr, IndicesWithSymbolicBoundsKeepTheirValues) {
  Expr s0 = Expr::symbol(0, {2, kUnbounded}, 5);
  Expr s1 = Expr::symbol(1, {0, kUnbounded}, 7);
  const std::vector<Expr> choices = {s0, s1, s0 - 1, s1 + 1, s0 + s1, s1 - s0, floor_div(s0, 2), s0 * 4, 2, 3, 8};
  for (unsigned seed = 0; seed < 150; ++seed) {
    std::mt19937 random(seed);
    auto below = [&](int64_t count) { return static_cast<int64_t>(random() % count); };
    std::vector<Expr> sizes(3);
    for (Expr& size : sizes) size = choices[below(std::ssize(choices))];
    Numbers numbers = {2 + below(4), 6 + below(4)};
    Expr outer = index_variable("i", sizes[0] * sizes[1]);
    Expr inner = index_variable("j", sizes[2]);
    const int64_t i = below(evaluate(sizes[0] * sizes[1], numbers));
    const int64_t j = below(evaluate(sizes[2], numbers));
    auto at_point = [&](const Expr& variable) {
      return variable == outer ? i : variable == inner ? j : evaluate(variable, numbers);
    };
    Expr index = outer * sizes[2] + inner;
    Expr expected = substitute(index, at_point);
    for (int view = 0; view < 2; ++view) {
      std::ranges::shuffle(sizes, random);
      int64_t shift = below(4) == 0 ? below(5) - 2 : 0;
      auto transposed = [&](const Expr& flat, const Expr& a, const Expr& b) {
        Expr rest = floor_div(flat + shift, a);
        return floor_div(rest, b) * a * b + floor_mod(flat + shift, a) * b + floor_mod(rest, b);
      };
      index = transposed(index, sizes[0], sizes[1]);
      expected = transposed(expected, evaluate(sizes[0], numbers), evaluate(sizes[1], numbers));
      ASSERT_EQ(substitute(index, at_point).value(), expected.value()) << "seed " << seed << ": " << cat(index);
      ASSERT_GE(magnitude(index, numbers), std::abs(expected.value())) << "seed " << seed;
    }
  }
}

TEST(Expr, PrintsAsPython) {
  Expr s = Expr::variable("s", {0, 100});
  EXPECT_EQ(cat(floor_div(s + 1, 2) * 3 - s - 4), "(s + 1) // 2 * 3 - s - 4");
  EXPECT_EQ(cat(floor_div(s, 2) * -1), "s // 2 * -1");
}

}  // namespace
}  // namespace fulmen
