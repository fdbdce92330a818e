#pragma once

#include "ir/trace.h"

namespace fulmen {

// Turns a scatter by a permutation, such as the indices of a sort, into a gather by its inverse. If the indices were
// divided by k, as where each token is sent to k experts, each row gathers its k slices and reduces them.
// Ops before `first` stay as they are.
Trace invert_permutations(const Trace& flat, size_t first = 0);

}  // namespace fulmen
