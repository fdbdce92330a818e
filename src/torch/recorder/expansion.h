#pragma once

#include "executors/executor.h"
#include "ops/backward.h"
#include "passes/batching/vmap.h"
#include "torch/api.h"

// Python functions traced into ops on behalf of a pass.
namespace fulmen::torch {

// Differentiates an op by tracing PyTorch's own formula. If the formula cannot be traced, backward runs the op again
// under autograd, so that it also raises where eager's backward does.
void trace_pytorch_formula(Backward& d);

// The same, in a form that can be differentiated and batched in its turn.
void trace_composable_formula(Backward& d);

// That, as a `TracedFormula`: it does nothing where autograd would have to run the op.
bool try_composable_formula(Backward& d);

// A `ForwardRule`: the op runs under `torch.func.jvp` on every call.
Values apply_forward_rule(Builder& b, const Op& op, const Values& tangents);

// Batches an op by tracing PyTorch's own rule. If that cannot be traced, the op runs under `torch.vmap` on every call.
PytorchBatching pytorch_batching();

// An operator executor written in Python: `implementations` maps ATen targets to functions of the op's arguments,
// which may return NotImplemented.
Executor python_executor(std::string name, const nb::dict& implementations);

}  // namespace fulmen::torch
