#pragma once

#include "torch/python.h"

namespace fulmen::driver {

// Null unless every other thread is asleep, as a progress bar's monitor nearly always is. Two results are equal only if
// no other thread has run in between. It runs no bytecode, so no other thread runs during it either.
nb::object sleeping_threads();

}  // namespace fulmen::driver
