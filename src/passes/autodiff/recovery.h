#pragma once

#include "ir/trace.h"

namespace fulmen {

// How to get a forward pass's values back from some of them, without repeating a draw or another effect.
class Recovery {
 public:
  explicit Recovery(const Trace& forward);

  // What CSE has made of a value, and so the name under which it could be saved. Empty if forward does not compute it.
  Value merged(const Value& value) const;

  // What a merged value is a copy of, perhaps in another layout. Empty if it is none.
  Value original(const Value& copy) const;

  // The values that follow from these merged ones.
  ValueSet reach(ValueSet known) const;

  // The ops that compute a value within reach, in order.
  std::vector<OpRef> ops_towards(const Value& value, const std::function<bool(const Value&)>& is_known) const;

 private:
  std::vector<OpRef> ops_;
  ValueMap<Value> merged_;
  ValueMap<Value> originals_;
};

}  // namespace fulmen
