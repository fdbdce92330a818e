#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <vector>

#include "base/source_line.h"

namespace fulmen {

namespace nb = nanobind;

// Takes over a new reference from the C API, throwing the pending exception if there is none.
inline nb::object checked(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

// The registers of one call of a compiled function, shared by its prologues, graphs and epilogue.
using Slot = uint32_t;
using Slots = std::vector<nb::object>;

struct GuardFailure {
  std::string reason;
  SourceLine line;
};

}  // namespace fulmen
