#pragma once

#include <string_view>

#include "interpreter/interpreter.h"

namespace fulmen::interpreter {

using Model = nb::object (*)(Interpreter& in, nb::handle callable, Arguments& arguments);

// What the interpreter knows about a C callable: a model that stands in for it, or a signature that says what it
// does to each argument, so that it can run natively once that is guarded. A signature has one letter for each
// positional argument, `self` included. The last letter also covers the remaining arguments and the keywords.
//
//   -  passes it along          l  reads its length        k  reads its keys      s  reads its elements
//   h  hashes it, or its items  d  compares or formats all of it                  w  changes it
//   i  iterates over it         H  iterates and hashes     D  iterates and compares or formats
//   f  calls it                 n  wants an index          r  wants a real number
//   W  compares its elements and changes it
struct Native {
  std::string_view signature;
  Model model = nullptr;
  size_t min_arguments = 0;  // With fewer or more positional arguments, the callable itself raises the error.
  size_t max_arguments = 0;
  bool only_shows = false;  // It hands its positional arguments to the epilogue unread.
};

inline constexpr size_t kAnyCount = ~size_t{0};

void load_natives();
const Native* find_native(nb::handle callable);

// `names` is separated by spaces. Those that this version of Python lacks are skipped.
void declare(const char* module, std::string_view owner, std::string_view names, Native native);
void declare_signatures();
void declare_builtin_models();
void declare_container_models();
void declare_library_models();
void declare_number_models();
void declare_numpy_models();  // Once the program has imported NumPy.

// The result of a call of NumPy that involves only plain numbers. Null for any other.
nb::object call_without_arrays(Interpreter& in, nb::handle callable, Arguments& arguments);

// The module fulmen._lookasides.intrinsics.
nb::handle helpers();

nb::object call_with_signature(Interpreter& in, nb::handle callable, Arguments& arguments, std::string_view signature);

// Interprets the stand-in in `GENERAL`. Gives null if there is none.
nb::object call_general(Interpreter& in, nb::handle callable, Arguments& arguments);

// A positional or keyword argument, or null.
nb::handle argument(const Arguments& arguments, size_t position, nb::handle keyword = {});

}  // namespace fulmen::interpreter
