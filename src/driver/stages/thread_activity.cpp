#include "driver/stages/thread_activity.h"

#include <pthread.h>

#include <ctime>

#include "torch/python.h"

namespace fulmen::driver {
namespace {

int64_t cpu_nanoseconds(const PyThreadState& thread) {
  clockid_t clock{};
  timespec time{};
  if (pthread_getcpuclockid(thread.thread_id, &clock) == 0 && clock_gettime(clock, &time) == 0)
    return time.tv_sec * 1'000'000'000 + time.tv_nsec;
  static int64_t unknown = 0;
  return ++unknown;
}

// Python numbers its thread states in order, so a new one tells how many there have been.
uint64_t threads_ever_started() {
  static uint64_t probes = 0;
  PyThreadState* probe = PyThreadState_New(PyInterpreterState_Get());
  uint64_t number = PyThreadState_GetID(probe);
  PyThreadState_Clear(probe);
  PyThreadState_Delete(probe);
  return number - ++probes;
}

}  // namespace

ThreadActivity ThreadActivity::now() {
  ThreadActivity activity{threads_ever_started()};
  PyThreadState* thread = PyInterpreterState_ThreadHead(PyInterpreterState_Get());
  for (; thread != nullptr; thread = PyThreadState_Next(thread)) {
    // One without a frame, such as autograd's, works only for a thread that has one.
    PyFrameObject* frame = thread == PyThreadState_Get() ? nullptr : PyThreadState_GetFrame(thread);
    if (frame == nullptr) continue;
    Py_DECREF(frame);
    ++activity.threads;
    activity.nanoseconds += cpu_nanoseconds(*thread);
  }
  return activity;
}

}  // namespace fulmen::driver
