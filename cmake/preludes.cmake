# Embeds the kernel preludes in the compiler as strings.
set(prelude_definitions "")
file(GLOB_RECURSE preludes CONFIGURE_DEPENDS src/*.inc)
foreach(prelude ${preludes})
  cmake_path(GET prelude STEM name)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${prelude})
  file(READ ${prelude} text)
  string(APPEND prelude_definitions "std::string_view ${name}() { return R\"prelude(${text})prelude\"; }\n")
endforeach()
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/preludes.cpp @ONLY CONTENT [[
#include "codegen/preludes.h"

namespace fulmen::codegen::preludes {
@prelude_definitions@
}  // namespace fulmen::codegen::preludes
]])
target_sources(fulmen_core PRIVATE ${PROJECT_BINARY_DIR}/preludes.cpp)
