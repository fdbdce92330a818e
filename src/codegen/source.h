#pragma once

#include "codegen/indices.h"
#include "codegen/size_class.h"

namespace fulmen::codegen {

// One variant of a program's kernel. Its expressions are in the program's parameters.
struct Source {
  std::string prelude;
  std::string kernel;
  SizeClass sizes;
  Indices indices;  // Gives the numbers that it takes.
  Expr tasks;       // On a GPU, blocks.
};

}  // namespace fulmen::codegen
