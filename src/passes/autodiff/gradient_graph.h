#pragma once

#include <optional>

#include "ops/backward.h"

namespace fulmen {

// Applies PyTorch's formula for an op, in its differentiable form. False if that cannot be traced.
using TracedFormula = std::function<bool(Backward&)>;

// The ops of `torch.autograd.grad(create_graph=True)`, to follow `trace`, which writes only to its inputs. They freely
// use its values, and have an output for each target, empty where eager's gradient is None.
//
// They are PyTorch's formulas rather than Fulmen's rules. Both give the same first derivative, but the formulas also
// decide which tensors it has edges to, and so where the next one is zero and where it is None.
// Nothing if the ops might not be eager's.
std::optional<Trace> gradient_graph(const Trace& trace, const Values& roots, const Values& cotangents,
                                    const Values& targets, const TracedFormula& formula);

}  // namespace fulmen
