#pragma once

#include "ops/attention.h"

namespace fulmen::kernels::flash {

// The terms of a score function that may be there to hide keys: selections of a very low number, and added tensors that
// all heads share. Where they are very low a tile can be skipped, and where they are 0 they need not be computed.
struct Masking {
  Subtrace terms;                // (batch, head, query, key) to their sum, in float32.
  std::optional<Subtrace> rest;  // The score function where that is 0, unless it then changes nothing.
  bool replaces = false;         // Whether a hidden score is replaced, so that a NaN in it is lost.
};

// None if the op has a mask of its own, or no such terms, or only one tile.
std::optional<Masking> find_masking(const ops::Attention& attention);

}  // namespace fulmen::kernels::flash
