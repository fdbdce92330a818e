#pragma once

#include <exception>

#include "torch/python.h"

namespace fulmen::interpreter {

// Another thread has changed Python state that the call read. The call starts again, in eager.
struct Raced : std::exception {};

inline bool has_other_threads() {
  return PyThreadState_Next(PyInterpreterState_ThreadHead(PyInterpreterState_Get())) != nullptr;
}

}  // namespace fulmen::interpreter
