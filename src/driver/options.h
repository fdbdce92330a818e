#pragma once

#include "driver/compile/compiled_trace.h"

namespace fulmen::driver {

struct Options {
  Backends backends;
  nb::dict lookasides;
  bool fullgraph = false;
  bool uses_cache = true;
  size_t compilation_limit = 0;
  bool arguments_vary = false;  // Their sizes and numbers are symbolic from the first call.
  bool sizes_vary = true;       // A size that has changed becomes symbolic.
  bool keeps_log = false;       // Of the interpreter.
  bool shows_progress = false;
  bool only_rehearses = false;  // A call compiles and undoes what it did. It gives None, or why it failed.
  // A call may change only tensors that are marked as scratch, which no other thread sees. Where it would do more, or
  // run eagerly, it raises a `CaptureError` instead.
  bool writes_to_scratch = false;
};

}  // namespace fulmen::driver
