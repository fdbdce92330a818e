#pragma once

#include "base/embedded.h"
#include "base/text.h"
#include "codegen/indices.h"
#include "codegen/size_class.h"

namespace fulmen::codegen {

inline std::string_view prelude(std::string_view name) { return embedded_file(cat("codegen/preludes/", name, ".inc")); }

// One variant of a program's kernel. Its expressions are in the program's parameters.
struct Source {
  std::string name;  // Of the function.
  std::string prelude;
  std::string kernel;
  SizeClass sizes;
  Indices indices;  // Gives the numbers that it takes.
  Expr tasks;       // On a GPU, blocks.
};

}  // namespace fulmen::codegen
