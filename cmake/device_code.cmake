# Embeds every .inc file under src/ in the compiler as a string.
file(GLOB_RECURSE device_files CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/src src/*.inc)
set(embedded_entries "")
foreach(path ${device_files})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS src/${path})
  file(READ src/${path} text)
  string(APPEND embedded_entries "  if (path == \"${path}\") return R\"embedded(${text})embedded\";\n")
endforeach()
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/embedded.cpp @ONLY CONTENT [[
#include "base/embedded.h"

#include "base/error.h"

std::string_view fulmen::embedded_file(std::string_view path) {
@embedded_entries@
  FULMEN_FAIL("there is no device code in ", path);
}
]])
target_sources(fulmen_core PRIVATE ${PROJECT_BINARY_DIR}/embedded.cpp)
