#pragma once

#include "ir/arg.h"
#include "torch/python.h"

namespace fulmen::torch {

// What an opaque op returns, in terms of the symbols in its arguments.
struct Extrapolation {
  struct Leaf {
    Shape sizes, strides;  // Of a tensor.
    Arg integer;           // None unless the leaf is an int.
  };
  nb::object example;  // For this call's numbers, with fake tensors. NotImplemented if only running it would tell.
  std::vector<Leaf> leaves;
  bool is_symbolic = false;
};

// Meta kernels need sympy for symbolic sizes. So they are run at a few concrete sizes, and expressions are fitted to
// what they give. Symbols that cannot vary, or that no expression accounts for, are tied together or pinned.
// `infer` gives the op's result for some numbers, or NotImplemented.
Extrapolation extrapolate(const Args& args, const std::function<nb::object(const Numbers&)>& infer);

// Strides as products of the sizes inside them, given this call's `actual` type. `other` supplies the rest.
Shape explain_strides(const Shape& sizes, const TensorType& actual, const std::function<Expr(int dim)>& other);

}  // namespace fulmen::torch
