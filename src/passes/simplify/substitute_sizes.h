#pragma once

#include "ir/trace.h"

namespace fulmen {

// Rewrites types and arguments without the symbols that the thread's assumptions have eliminated.
class SizeSubstitution {
 public:
  Trace apply(const Trace& trace);

  // What stands for a value in the new trace: itself, unless its type changes.
  const Value& apply(const Value& value);
  Values apply(const Values& values);

 private:
  OpRef apply(const OpRef& op);

  ValueMap<Value> replacements_;
};

}  // namespace fulmen
