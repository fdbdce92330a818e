#pragma once

#include "kernels/template.h"

// Weights that are stored as codes, and read through `ops::kUnpack`.
namespace fulmen::kernels {

// Turns each product with an unpacked weight into a kPackedLinear, whose kernel decodes as it goes, if that is faster.
Trace multiply_packed_weights(const Trace& trace, const Options& options);

}  // namespace fulmen::kernels
