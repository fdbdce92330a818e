#include "symbolic/limits.h"

#include <algorithm>

#include "symbolic/atom.h"

namespace fulmen {
namespace {

constexpr size_t kLongestExpression = 1 << 16;

// Well below that, since strides multiply sizes and indices repeat them.
constexpr size_t kLongestNumber = 1 << 10;
constexpr size_t kLongestAtomOfNumber = 48;

// By how much other sizes may multiply the terms of the longest.
constexpr double kMostGrowthOfProduct = 64;

constexpr int kMostNestedRewrites = 512;

thread_local int open_rewrites = 0;
thread_local int nested_rewrites = 0;

}  // namespace

void refuse_overflow() { throw Inexpressible("a size or an index does not fit in 64 bits"); }

size_t length_of(const Expr& expr) {
  size_t length = 0;
  for (const Multiple& multiple : expr.multiples()) length += multiple.atom->length;
  return length;
}

void refuse_if_too_long(size_t length) {
  if (length > kLongestExpression) throw Inexpressible("the formula for a size or an index is too long");
}

bool is_unwieldy(const Expr& expr) {
  auto is_long = [](const Multiple& multiple) { return multiple.atom->length > kLongestAtomOfNumber; };
  return length_of(expr) > kLongestNumber || std::ranges::any_of(expr.multiples(), is_long);
}

bool have_unwieldy_product(std::span<const Expr> sizes) {
  double all = 1;
  double most = 1;
  for (const Expr& size : sizes) {
    auto terms = static_cast<double>(size.multiples().size() + (size.constant_part() != 0 ? 1 : 0));
    all *= std::max(terms, 1.0);
    most = std::max(most, terms);
  }
  return all > most * kMostGrowthOfProduct;
}

RewriteBudget::RewriteBudget() {
  nested_rewrites = open_rewrites++ == 0 ? 0 : nested_rewrites + 1;
  is_spent_ = nested_rewrites > kMostNestedRewrites;
}

RewriteBudget::~RewriteBudget() { --open_rewrites; }

}  // namespace fulmen
