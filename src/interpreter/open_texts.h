#pragma once

#include <unordered_map>

#include "interpreter/ledger/ledger.h"

namespace fulmen::interpreter {

// The f-strings that show symbolic numbers. Most are messages that nobody reads, so each holds this call's values and
// pins them only once the program looks at it. One that is only printed or logged is made anew by the epilogue.
class OpenTexts {
 public:
  explicit OpenTexts(TensorTracer& tracer) : tracer_(tracer) {}

  // Applies a C function that gives text. Null unless the arguments are plain but for symbolic numbers or open texts.
  nb::object make(nb::handle function, const std::vector<nb::object>& arguments);

  void close(nb::handle object) {
    if (!recipes_.empty()) close_if_open(object);
  }

  // The function and its arguments, or null if the object is not an open text.
  const Arguments* recipe(nb::handle object) const;

 private:
  struct Entry {
    nb::object text;
    Arguments recipe;
  };

  void close_if_open(nb::handle object);

  TensorTracer& tracer_;
  std::unordered_map<PyObject*, Entry> recipes_;
};

}  // namespace fulmen::interpreter
