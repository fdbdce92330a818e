#pragma once

#include "loops/program.h"

namespace fulmen::codegen {

// The prelude for small number formats, or nothing if the program has none.
std::string_view formats_prelude(const fusion::Program& program);

// That prelude's type for a packing, with rows of this many elements.
std::string packing_type(const Packing& packing, int64_t depth);

}  // namespace fulmen::codegen
