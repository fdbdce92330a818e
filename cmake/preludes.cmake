# Embeds the kernel preludes in the compiler as strings.
set(prelude_definitions "")
foreach(name common copies cpu cpu_attention cpu_blocked_products cpu_blocks cpu_math cpu_packed cpu_powers cpu_products
             cpu_trigonometry cuda cuda_attention cuda_compound cuda_matmul cuda_packed cuda_products cuda_sum_rows
             cuda_tile_order cuda_tiled_attention cuda_tma cuda_transpose cuda_warpgroup_packed cuda_warpgroup_products
             cuda_wgmma formats)
  set(prelude ${PROJECT_SOURCE_DIR}/src/codegen/preludes/${name}.inc)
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
