#pragma once

#include <algorithm>
#include <iterator>
#include <vector>

namespace fulmen {

// Distinct numbers in ascending order.
using IndexSet = std::vector<size_t>;

inline bool includes(const IndexSet& whole, const IndexSet& part) { return std::ranges::includes(whole, part); }
inline bool contains(const IndexSet& set, size_t index) { return std::ranges::binary_search(set, index); }

inline void unite(IndexSet& set, const IndexSet& more) {
  if (includes(set, more)) return;
  IndexSet both;
  std::ranges::set_union(set, more, std::back_inserter(both));
  set = std::move(both);
}

inline void insert(IndexSet& set, size_t index) {
  auto place = std::ranges::lower_bound(set, index);
  if (place == set.end() || *place != index) set.insert(place, index);
}

}  // namespace fulmen
