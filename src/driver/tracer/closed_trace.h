#pragma once

#include "driver/options.h"
#include "ir/builder.h"
#include "torch/runner/plan_runner.h"

namespace fulmen::driver {

// Ops that take all that they read as operands, and so may outlive the tracing that made them: those of the function
// that `vjp` returns, for instance.
struct ClosedTrace {
  Trace trace;                             // Takes the captured values, and then its own inputs.
  std::vector<Arg> symbols;                // The numbers that a caller has to supply.
  nb::object compiled = nb::none();        // For calls from outside compiled code.
  std::shared_ptr<const Options> options;  // For those, if it is a part of a compiled function.

  // Closes `open`, which reads values of `outer`. Those that it has to be given are added to `captured`.
  ClosedTrace(const Trace& outer, const Trace& open, Values& captured);

  // Both take a Python number, symbolic or plain, for each of `symbols`.
  Values record(Builder& b, const Values& operands, nb::handle numbers) const;
  torch::Tensors run(const torch::Tensors& operands, nb::handle numbers) const;
};

}  // namespace fulmen::driver
