#pragma once

#include "base/error.h"

namespace fulmen::interpreter {

// A plain Unsupported has the instruction that met it run for real, with a warning. These two are handled otherwise.

// It was asked for, or follows from an earlier fallback: there is no warning, and `fullgraph` allows it.
struct QuietlyUnsupported : Unsupported {
  QuietlyUnsupported() : Unsupported("it goes on with what ran eagerly") {}
};

// One real instruction would not help, or would not find the real frames that it looks for.
struct WhollyUnsupported : Unsupported {
  using Unsupported::Unsupported;
};

}  // namespace fulmen::interpreter
