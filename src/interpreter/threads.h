#pragma once

#include <exception>

#include "torch/python.h"

namespace fulmen::interpreter {

// Another thread has changed Python state that the call read. The call starts again, in eager.
struct Raced : std::exception {};

// A read of shared state and a write that follows from it, with no tensor operation between them: taking a job, or
// advancing a counter whose value is used. In eager, another thread hardly ever comes between the two.
struct Ticket {
  size_t operations;  // How many tensor operations came before it,
  size_t effects;     // and how many side effects there had been once it was drawn.
};

inline bool has_other_threads() {
  return PyThreadState_Next(PyInterpreterState_ThreadHead(PyInterpreterState_Get())) != nullptr;
}

}  // namespace fulmen::interpreter
