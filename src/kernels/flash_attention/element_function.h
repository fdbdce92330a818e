#pragma once

#include "kernels/cuda_writer.h"
#include "kernels/flash_attention/tiled_captures.h"
#include "kernels/launch.h"

namespace fulmen::kernels {

// A sub-trace as a kernel evaluates it: a C++ lambda, for one element at a time.
struct ElementFunction {
  std::string name;
  std::string parameters;
  std::vector<std::string> statements;  // They call the first tensor `tensor0`, and the first number `captured0`.
  struct Tensor {
    Window window;
    bool is_tiled = false;

    void fields(Fields& f) { f(window, is_tiled); }
  };
  std::vector<Tensor> tensors;
  std::vector<Expr> numbers;  // Integers, or the bits of doubles.

  void fields(Fields& f) { f(name, parameters, statements, tensors, numbers); }

  // Defines the variable `name`.
  void write(CudaWriter& out) const;
};

// Whether generated code can compute every op of the function.
bool can_generate(const Subtrace& function);

// Whether the function may give other results for another value of this parameter.
bool depends_on(const Subtrace& function, size_t parameter);

// From a function of (x, ...), that of (gradient, x, ...) which gives the gradient of x. Throws Declined if it has
// none. It also adds the gradient of each element that it reads of the captures in `totals` to that of the total.
Subtrace derivative_of(const Subtrace& function, const ValueMap<Value>& totals);

// The copies that a score function or its derivative reads in place of its captures.
using TiledCopies = std::vector<std::pair<flash::TiledCapture, Value>>;

// With `copies`, its last parameter is an `fm_place`.
ElementFunction element_function(std::string name, const Subtrace& function, const Launch& launch, const Graph& graph,
                                 const std::optional<TiledCopies>& copies);

}  // namespace fulmen::kernels
