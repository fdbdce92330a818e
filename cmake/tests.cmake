# The system's GoogleTest if there is one, or else a download.
find_package(GTest QUIET)
if(NOT GTest_FOUND)
  include(FetchContent)
  set(BUILD_GMOCK OFF)
  set(INSTALL_GTEST OFF)
  FetchContent_Declare(googletest URL https://github.com/google/googletest/archive/refs/tags/v1.15.2.tar.gz)
  FetchContent_MakeAvailable(googletest)
endif()

enable_testing()
file(GLOB test_sources CONFIGURE_DEPENDS tests/cpp/*.cpp)

# The manual's example of a template.
set(page ${PROJECT_SOURCE_DIR}/docs/internals/adding-a-template.md)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${page})
file(READ ${page} text)
string(REGEX MATCH "```cpp\n([^`]*)```" block "${text}")
file(CONFIGURE OUTPUT row_scan.cpp CONTENT "@CMAKE_MATCH_1@" @ONLY)

add_executable(fulmen_tests ${test_sources} ${PROJECT_BINARY_DIR}/row_scan.cpp)
target_compile_options(fulmen_tests PRIVATE ${FULMEN_WARNINGS})
target_precompile_headers(fulmen_tests PRIVATE <gtest/gtest.h> ${FULMEN_STANDARD_HEADERS})
target_link_libraries(fulmen_tests PRIVATE fulmen_core GTest::gtest_main)
add_test(NAME fulmen_tests COMMAND fulmen_tests)
