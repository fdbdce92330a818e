#pragma once

namespace fulmen::driver {

// One thread traces at a time, since tracing changes PyTorch's global settings before it restores them.
class TracingLock {
 public:
  TracingLock();
  TracingLock(const TracingLock&) = delete;
  TracingLock& operator=(const TracingLock&) = delete;
  ~TracingLock();

  static bool is_held();  // By this thread.
};

}  // namespace fulmen::driver
