#pragma once

#include "loops/program.h"

namespace fulmen::codegen {

// Whether it needs the prelude for small number formats.
bool uses_formats(const loops::Program& program);

// That prelude, or nothing.
std::string_view formats_prelude(const loops::Program& program);

}  // namespace fulmen::codegen
