#include "driver/tracer/watched_memory.h"

#include <algorithm>

#include "base/error.h"

namespace fulmen::driver {

void WatchedMemory::watch(const Value& root, bool refuses_writes) {
  states_[root] = std::make_shared<State>(State{.refuses_writes = refuses_writes});
}

void WatchedMemory::note_write(const Value& root, Write write) {
  auto found = states_.find(root);
  if (found == states_.end()) return;
  if (found->second->refuses_writes) throw Unsupported("it writes to a weight that is kept in another form");
  found->second->strongest = std::max(found->second->strongest, write);
}

WatchedMemory::Write WatchedMemory::strongest_write(const Value& root) const {
  auto found = states_.find(root);
  return found == states_.end() ? Write::kNone : found->second->strongest;
}

void WatchedMemory::keep_reachable(const Values& live, const Aliases& aliases) {
  ValueMap<std::shared_ptr<State>> kept;
  for (const Value& value : live) {
    if (auto found = states_.find(aliases.root(value)); found != states_.end()) kept[value] = found->second;
  }
  states_ = std::move(kept);
}

}  // namespace fulmen::driver
