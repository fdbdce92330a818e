#pragma once

#include <unordered_map>

#include "interpreter/ledger/ledger.h"

namespace fulmen::interpreter {

// The f-strings that show symbolic numbers. Most are messages that nobody reads, so each holds this call's values and
// pins them only once the program looks at it. One that is only printed or logged is made anew by the epilogue.
class LazyFStrings {
 public:
  explicit LazyFStrings(TensorTracer& tracer) : tracer_(tracer) {}

  // Applies a C function that gives text. Null unless the arguments are plain but for symbolic numbers or lazy
  // f-strings.
  nb::object make(nb::handle function, const std::vector<nb::object>& arguments);

  void force(nb::handle object) {
    if (!recipes_.empty()) force_if_lazy(object);
  }

  // The function and its arguments, or null if the object is not a lazy f-string.
  const Arguments* recipe(nb::handle object) const;

 private:
  struct Entry {
    nb::object text;
    Arguments recipe;
  };

  void force_if_lazy(nb::handle object);

  TensorTracer& tracer_;
  std::unordered_map<PyObject*, Entry> recipes_;
};

}  // namespace fulmen::interpreter
