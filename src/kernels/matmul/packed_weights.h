#pragma once

#include "kernels/template.h"

// Weights that are stored as codes, and read through `ops::kUnpack`.
namespace fulmen::kernels {

// Turns each matmul with an unpacked weight into a kPackedLinear, if a template takes that and decodes as it goes.
Trace multiply_packed_weights(const Trace& trace, const Options& options);

}  // namespace fulmen::kernels
