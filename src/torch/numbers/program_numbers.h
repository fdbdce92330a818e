#pragma once

#include "ir/arg.h"
#include "torch/python.h"

// Symbolic numbers as the traced program holds them. They are subclasses of `torch.SymInt` and `SymFloat` that C code
// can use like ints and floats: arithmetic stays symbolic, a comparison is guarded, and all else pins the value.
namespace fulmen::torch {

// `int` or `float` for such a number, and null for any other object.
PyTypeObject* program_number_type(nb::handle object);

nb::object to_program(const Arg& number);

// Converts each of PyTorch's symbolic numbers in nested tuples, lists, dicts and slices.
nb::object with_program_numbers(nb::handle tree);
nb::object with_pinned_numbers(nb::handle tree);
nb::object with_current_numbers(nb::handle tree);  // With no guard.

// Calls a pure C function, or a method of `int` or `float`, on numbers of which some are symbolic.
nb::object call_on_numbers(nb::handle function, nb::handle arguments);

}  // namespace fulmen::torch
