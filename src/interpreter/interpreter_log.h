#pragma once

#include <unordered_set>

#include "torch/python.h"

namespace fulmen::interpreter {

// What the interpreter did, as tuples that `fulmen._tools.interpreter_log` reads. It keeps none of the program's
// values.
class InterpreterLog {
 public:
  // `shows_progress` prints each function's name when it is first entered.
  InterpreterLog(bool is_kept, bool shows_progress) : is_kept_(is_kept), shows_progress_(shows_progress) {}

  void enter(nb::handle code);
  void execute(nb::handle code, int offset);
  void leave(nb::handle code, const char* how);
  void divert(nb::handle callable, nb::handle stand_in);
  void call_natively(nb::handle callable);

  const nb::list& entries() const { return entries_; }

 private:
  void add(const nb::tuple& entry);

  bool is_kept_;
  bool shows_progress_;
  nb::list entries_;
  std::unordered_set<PyObject*> shown_;
};

}  // namespace fulmen::interpreter
