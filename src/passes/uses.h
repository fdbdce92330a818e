#pragma once

#include "ir/trace.h"
#include "ops/prims.h"

namespace fulmen {

// Finds the op behind a value that has only one use, which a pattern may therefore do away with.
class SoleUses {
 public:
  explicit SoleUses(const Trace& trace) : made_by_(producers(trace)) {
    for (const OpRef& op : trace.ops) {
      for (const Value& operand : op->args.tensors()) ++uses_[operand];
    }
    for (const Value& output : trace.outputs) ++uses_[output];
  }

  int count(const Value& value) const { return uses_.contains(value) ? uses_.at(value) : 0; }
  const Op* producer(const Value& value) const { return made_by_.contains(value) ? made_by_.at(value) : nullptr; }

  // Null for an input, and for a value with other uses.
  const Op* private_producer(const Value& value) const { return count(value) == 1 ? producer(value) : nullptr; }

  // The same for what `value` is a reshape of, if it is one.
  const Op* private_source(const Value& value) const {
    const Op* op = private_producer(value);
    return op != nullptr && op->is(prims::kReshape) ? private_source(op->args[0].tensor()) : op;
  }

 private:
  ValueMap<const Op*> made_by_;
  ValueMap<int> uses_;
};

}  // namespace fulmen
