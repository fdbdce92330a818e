cmake_minimum_required(VERSION 3.24)
project(fulmen LANGUAGES CXX)

option(FULMEN_PYTHON "Build the Python extension" ON)
option(FULMEN_TESTS "Build the C++ tests" OFF)
option(FULMEN_IN_PLACE "Put the extension in python/fulmen, for use through PYTHONPATH" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  # Without these two, ccache does not cache what uses a precompiled header.
  set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_SLOPPINESS=pch_defines,time_macros ${CCACHE})
endif()
find_package(Threads REQUIRED)

function(fulmen_sources result)
  list(TRANSFORM ARGN REPLACE "(.+)" "src/\\1/*.cpp" OUTPUT_VARIABLE patterns)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${patterns})
  set(${result} ${sources} PARENT_SCOPE)
endfunction()
set(FULMEN_WARNINGS -Wall -Wextra -Wno-missing-field-initializers)
set(FULMEN_STANDARD_HEADERS <algorithm> <array> <functional> <map> <memory> <optional> <set> <span> <stdexcept>
                            <string> <unordered_map> <unordered_set> <variant> <vector>)

# The compiler proper: no Python and no torch.
fulmen_sources(core_sources base symbolic ir ops passes loops codegen kernels fusion runtime executors)
add_library(fulmen_core STATIC ${core_sources})
target_include_directories(fulmen_core PUBLIC src)
target_compile_options(fulmen_core PRIVATE ${FULMEN_WARNINGS})
target_precompile_headers(fulmen_core PRIVATE ${FULMEN_STANDARD_HEADERS})
target_link_libraries(fulmen_core PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
include(cmake/device_code.cmake)

if(FULMEN_PYTHON)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
  find_package(nanobind CONFIG REQUIRED)
  fulmen_sources(extension_sources torch interpreter driver bindings)
  nanobind_add_module(_C NOMINSIZE NB_SUPPRESS_WARNINGS ${extension_sources})
  target_include_directories(_C SYSTEM PRIVATE third_party)
  target_compile_options(_C PRIVATE ${FULMEN_WARNINGS})
  target_precompile_headers(_C PRIVATE <nanobind/nanobind.h> ${FULMEN_STANDARD_HEADERS})
  target_link_libraries(_C PRIVATE fulmen_core)
  if(FULMEN_IN_PLACE)
    set_target_properties(_C PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_SOURCE_DIR}/python/fulmen)
  endif()
  install(TARGETS _C LIBRARY DESTINATION fulmen)
endif()

if(FULMEN_TESTS)
  include(cmake/tests.cmake)
endif()
