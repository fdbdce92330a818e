#pragma once

#include "kernels/cuda_writer.h"
#include "kernels/launch.h"

namespace fulmen::kernels {

// A sub-trace as a kernel evaluates it: a C++ lambda, for one element at a time.
struct ElementFunction {
  std::string name;
  std::string parameters;
  std::vector<std::string> statements;  // They call the first tensor `tensor0`, and the first number `captured0`.
  std::vector<Window> tensors;
  std::vector<Expr> numbers;  // Integers, or the bits of doubles.

  void fields(Fields& f) { f(name, parameters, statements, tensors, numbers); }

  // Defines the variable `name`.
  void write(CudaWriter& out) const;
};

// Whether generated code can compute every op of the function.
bool can_generate(const Subtrace& function);

// Whether the function may give other results for another value of this parameter.
bool depends_on(const Subtrace& function, size_t parameter);

// From a function of (x, ...) that is x + f(...), f.
std::optional<Subtrace> addend_of(const Subtrace& function);

// From a function of (x, ...), that of (gradient, x, ...) which gives the gradient of x. Throws Declined if it has
// none.
Subtrace derivative_of(const Subtrace& function);

ElementFunction element_function(std::string name, const Subtrace& function, const Launch& launch, const Graph& graph);

}  // namespace fulmen::kernels
