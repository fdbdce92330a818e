#include "driver/tracer/layout_copies.h"

#include <algorithm>

namespace fulmen::driver {

void LayoutCopies::add(const Value& source, const Value& copy, const Aliases& aliases, bool source_is_real) {
  Value source_root = aliases.root(source);
  Value copy_root = aliases.root(copy);
  Copy added{source.type(), copy.type(), {source_root}, {copy_root}, source_is_real};
  for (Copy& earlier : unsettled_) {
    if (!earlier.source_side.contains(source_root) && !earlier.copy_side.contains(source_root)) continue;
    added.source_is_real |= earlier.source_is_real;
    for (ValueSet* side : {&earlier.source_side, &earlier.copy_side}) {
      added.source_side.insert(side->begin(), side->end());
      if (side->contains(source_root)) side->insert(copy_root);
    }
  }
  unsettled_.push_back(std::move(added));
}

bool LayoutCopies::settle(const std::function<bool(const Copy&)>& is_noticed) {
  auto holds = [&](const Copy& copy) { return !is_noticed(copy) || rule_out_view(copy.from, copy.to); };
  if (!std::ranges::all_of(unsettled_, holds)) return false;
  std::erase_if(unsettled_, is_noticed);
  return true;
}

bool LayoutCopies::settle_for_write(const Value& root, bool is_real) {
  return settle([&](const Copy& copy) {
    return copy.source_side.contains(root) || copy.copy_side.contains(root) || (is_real && copy.source_is_real);
  });
}

bool LayoutCopies::settle_all() {
  return settle([](const Copy&) { return true; });
}

void LayoutCopies::keep_reachable(const Values& live, const Aliases& aliases) {
  if (unsettled_.empty()) return;
  ValueMap<Values> by_root;
  for (const Value& value : live) by_root[aliases.root(value)].push_back(value);
  for (Copy& copy : unsettled_) {
    for (ValueSet* side : {&copy.source_side, &copy.copy_side}) {
      ValueSet reachable;
      for (const Value& root : *side) reachable.insert(by_root[root].begin(), by_root[root].end());
      *side = std::move(reachable);
    }
  }
  std::erase_if(unsettled_, [](const Copy& copy) {
    return copy.copy_side.empty() || (copy.source_side.empty() && !copy.source_is_real);
  });
}

}  // namespace fulmen::driver
