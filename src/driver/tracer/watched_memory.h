#pragma once

#include <memory>

#include "passes/aliases.h"

namespace fulmen::driver {

// Tensors that only stand for a weight which is kept in another form: see `fulmen._pytorch.watched`.
class WatchedMemory {
 public:
  enum class Write : uint8_t { kNone, kAssignment, kInPlace };

  void watch(const Value& root, bool refuses_writes);
  void note_write(const Value& root, Write write = Write::kInPlace);
  bool contains(const Value& root) const { return states_.contains(root); }
  Write strongest_write(const Value& root) const;

  // At the end of a segment. The values that live on are the roots of the next.
  bool is_empty() const { return states_.empty(); }
  void keep_reachable(const Values& live, const Aliases& aliases);

 private:
  struct State {
    bool refuses_writes = false;
    Write strongest = Write::kNone;
  };

  ValueMap<std::shared_ptr<State>> states_;
};

}  // namespace fulmen::driver
