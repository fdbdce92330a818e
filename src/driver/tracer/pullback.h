#pragma once

#include "ir/builder.h"
#include "torch/runner/plan_runner.h"

namespace fulmen::driver {

// The code of the function that `vjp` returns. It may outlive the tracing that made it.
struct Pullback {
  Trace trace;                       // From the saved values, then the cotangents, to the gradients.
  std::vector<Arg> symbols;          // The numbers that a caller has to supply.
  nb::object compiled = nb::none();  // For calls from outside compiled code.

  // Closes `backward`, which was made from `function`. The values that it has to be given are added to `saved`.
  Pullback(const Trace& function, const Trace& backward, Values& saved);

  // Both take a Python number, symbolic or plain, for each of `symbols`.
  Values record(Builder& b, const Values& operands, nb::handle numbers) const;
  torch::Tensors run(const torch::Tensors& operands, nb::handle numbers) const;
};

}  // namespace fulmen::driver
