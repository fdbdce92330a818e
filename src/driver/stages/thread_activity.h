#pragma once

#include <cstdint>

namespace fulmen::driver {

// Two readings by one thread are equal only if no other Python thread has run in between.
struct ThreadActivity {
  uint64_t threads_started = 0;
  int64_t threads = 0;
  int64_t nanoseconds = 0;  // Of their CPU time.

  // Needs the GIL, and keeps it.
  static ThreadActivity now();

  bool operator==(const ThreadActivity&) const = default;
};

}  // namespace fulmen::driver
