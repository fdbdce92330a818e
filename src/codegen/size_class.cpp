#include "codegen/size_class.h"

#include <algorithm>

#include "symbolic/atom.h"
#include "symbolic/bounds.h"
#include "symbolic/limits.h"

namespace fulmen::codegen {
namespace {

bool is_wide(int64_t magnitude) {
  if (magnitude >= kUnbounded) refuse_overflow();
  return magnitude > kMaxNarrowIndex;
}

}  // namespace

bool SizeClass::at_most(const Expr& size, int64_t limit) {
  bool holds = evaluate(size, example_) <= limit;
  if (size.is_constant()) return holds;
  auto found = std::ranges::find(ranges_, size, &std::pair<Expr, Range>::first);
  Range& range = (found != ranges_.end() ? *found : ranges_.emplace_back(size, Range{INT64_MIN, INT64_MAX})).second;
  range = holds ? Range{range.low, std::min(range.high, limit)} : Range{std::max(range.low, limit + 1), range.high};
  return holds;
}

bool SizeClass::needs_wide_indices(const std::vector<Expr>& indices) {
  for (const Expr& index : indices) {
    if (!has_symbols(index)) {
      is_always_wide_ |= is_wide(magnitude(index));
    } else if (std::ranges::count(indices_, index) == 0) {
      indices_.push_back(index);
    }
  }
  return has_wide_index_ = has_wide_index(example_);
}

bool SizeClass::contains(std::span<const int64_t> parameters) const {
  for (const auto& [size, range] : ranges_) {
    int64_t value = evaluate(size, parameters);
    if (value < range.low || value > range.high) return false;
  }
  return has_wide_index(parameters) == has_wide_index_;
}

bool SizeClass::has_wide_index(std::span<const int64_t> parameters) const {
  int64_t largest = 0;
  for (const Expr& index : indices_) largest = std::max(largest, magnitude(index, parameters));
  return is_wide(largest) || is_always_wide_;
}

}  // namespace fulmen::codegen
