#include "driver/tracer/tracing_lock.h"

#include <pthread.h>

#include <mutex>

#include "torch/python.h"

namespace fulmen::driver {
namespace {

thread_local bool is_held_here = false;

std::mutex& mutex() {
  static std::mutex instance;
  // A forked child does not have the thread that was tracing. Waiting for that thread could deadlock.
  [[maybe_unused]] static int registered = pthread_atfork(nullptr, nullptr, [] {
    if (!is_held_here) new (&instance) std::mutex;
  });
  return instance;
}

}  // namespace

TracingLock::TracingLock() {
  nb::gil_scoped_release unlocked;
  mutex().lock();
  is_held_here = true;
}

TracingLock::~TracingLock() {
  is_held_here = false;
  mutex().unlock();
}

bool TracingLock::is_held() { return is_held_here; }

}  // namespace fulmen::driver
