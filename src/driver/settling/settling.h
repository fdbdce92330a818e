#pragma once

#include <string>
#include <unordered_map>
#include <unordered_set>

#include "driver/options.h"

namespace fulmen::driver {

// What the pieces of one callable have learnt about the places that keep it recompiling. `Misses` finds those, and
// `Splitter` ends pieces there. Both work under the tracing lock.
struct Settling {
  explicit Settling(const Options& options);

  struct Suspect {
    std::string cause;
    bool is_branch = false;  // It goes one of two ways, depending on data.
    bool is_lone = false;  // It is the only one in its tree so far, and worth no more than sharing the loops around it.
    bool is_noted = false;  // Users are told, however little runs for real.
  };

  bool may_split;
  bool has_split = false;
  bool is_crowded = false;  // Branches have multiplied somewhere, so others are suspected sooner.
  std::unordered_map<std::string, Suspect> suspects;  // By line.

  // By the digests of `interpreter::Site`.
  std::unordered_map<uint64_t, std::string> real_instructions;  // With the cause, if users are told.
  std::unordered_set<uint64_t> computing_frames;                // They have done floating-point arithmetic.
};

}  // namespace fulmen::driver
