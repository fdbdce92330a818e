#pragma once

#include "ir/arg.h"
#include "torch/python.h"

// How symbols pass through PyTorch: as the `node` of a `torch.SymInt`, `SymFloat` or `SymBool`.
namespace fulmen::torch {

// A plain number if it is known. Otherwise an instance of `type`, by default PyTorch's class for its kind.
nb::object to_symbolic(const Arg& number, nb::handle type = {});

// The number in one of PyTorch's three classes, or nothing for other objects. A truth value is decided.
std::optional<Arg> symbolic_from(nb::handle object);

void bind_symbolic_node(nb::module_& module);

}  // namespace fulmen::torch
