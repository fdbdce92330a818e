#pragma once

#include <mutex>

namespace fulmen {

// `fork` waits until no other thread holds one of these, since the child would have no thread to release it.
// Its holder must therefore never fork, nor wait for anything that a forking thread has, such as Python's lock.
class ForkSafeMutex : public std::mutex {
 public:
  ForkSafeMutex();
  ~ForkSafeMutex();
};

}  // namespace fulmen
