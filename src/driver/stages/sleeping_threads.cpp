#include "driver/stages/sleeping_threads.h"

#include "interpreter/objects.h"

namespace fulmen::driver {
namespace {

// Each sleep has a frame of its own there, which calls nothing of the program's.
bool is_asleep(PyFrameObject* frame) {
  nb::object code = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
  static const nb::handle wait = interpreter::find_object("threading", "Condition.wait.__code__");
  return code.is(wait);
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

nb::object sleeping_threads() {
  nb::list found;
  found.append(threads_ever_started());
  PyThreadState* thread = PyInterpreterState_ThreadHead(PyInterpreterState_Get());
  for (; thread != nullptr; thread = PyThreadState_Next(thread)) {
    // One without a frame, such as autograd's, works only for a thread that has one.
    PyFrameObject* frame = thread == PyThreadState_Get() ? nullptr : PyThreadState_GetFrame(thread);
    if (frame == nullptr) continue;
    found.append(nb::steal(reinterpret_cast<PyObject*>(frame)));
    if (!is_asleep(frame)) return {};
  }
  return found;
}

}  // namespace fulmen::driver
