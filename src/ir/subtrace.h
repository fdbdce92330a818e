#pragma once

#include <span>

#include "ir/trace.h"

namespace fulmen {

// The body of a `Subtrace`. Its values have no dimensions, and it names no value or symbol of another trace.
// A captured tensor is an input too, of which only the dtype is known here.
struct ScalarFunction {
  Trace trace;            // Takes the parameters and then the captures, and has one output.
  size_t parameters = 0;  // How many of the inputs they are.
  std::string source;     // A Python lambda. Functions that print alike are equal.

  const Value& output() const { return trace.outputs[0]; }
  std::span<const Value> captured() const { return std::span(trace.inputs).subspan(parameters); }
};

// Verifies the trace and drops the ops that its output does not need. Every op has one result and no keywords.
// A `Subtrace` prints as a list of the lambda and its captures.
std::shared_ptr<const ScalarFunction> make_scalar_function(Trace trace, size_t parameters);

// That of a tensor, int64 for an integer and float64 for a float.
DType captured_dtype(const Arg& capture);

}  // namespace fulmen
