#include "base/fork_safe_mutex.h"

#include <pthread.h>

#include <algorithm>
#include <set>
#include <thread>

namespace fulmen {
namespace {

struct Registry {
  std::mutex mutex;
  std::set<std::mutex*> members;
};

Registry& registry();

// They have no order, so it takes all or none.
void lock_all() {
  Registry& all = registry();
  while (true) {
    all.mutex.lock();
    auto busy = std::ranges::find_if_not(all.members, [](std::mutex* member) { return member->try_lock(); });
    if (busy == all.members.end()) return;
    std::for_each(all.members.begin(), busy, [](std::mutex* member) { member->unlock(); });
    all.mutex.unlock();
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

void unlock_all() {
  for (std::mutex* member : registry().members) member->unlock();
  registry().mutex.unlock();
}

// Never destroyed, since static members may outlive it.
Registry& registry() {
  static Registry* const kRegistry = (pthread_atfork(lock_all, unlock_all, unlock_all), new Registry);
  return *kRegistry;
}

}  // namespace

ForkSafeMutex::ForkSafeMutex() {
  std::scoped_lock lock(registry().mutex);
  registry().members.insert(this);
}

ForkSafeMutex::~ForkSafeMutex() {
  std::scoped_lock lock(registry().mutex);
  registry().members.erase(this);
}

}  // namespace fulmen
