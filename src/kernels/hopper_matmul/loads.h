#pragma once

#include "kernels/hopper_matmul/members.h"

namespace fulmen::kernels {

// What the schedule loads ahead for an epilogue, which reads it as `loaded.w0`, `loaded.w1` and so on.
struct Loaded {
  enum Kind : uint8_t { kOfElements, kOfColumns, kOtherVectors, kOneForVector };
  Kind kind;
  int buffer;    // The epilogue's own.
  int slot;      // Members share those of one kind and dtype.
  bool repeats;  // Every 64 columns, as a table of rotary embeddings may.

  void fields(Fields& f) { f(kind, buffer, slot, repeats); }
};

struct LoadPlan {
  std::vector<std::vector<Loaded>> of_members;
  int64_t registers = 0;
};

LoadPlan plan_loads(const Members& members);

// The load of a buffer, if an epilogue has just one.
const loops::Instruction* sole_load(const loops::Program& program, int buffer);

}  // namespace fulmen::kernels
