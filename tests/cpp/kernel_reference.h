#pragma once

#include "ir/trace.h"

// Runs primitives one element at a time, as plainly as possible, for kernels to be compared with.
namespace fulmen::testing {

// Holds every value of every basic type exactly.
using Number = long double;

// A tensor's elements in row-major order, whatever its strides.
using Elements = std::vector<Number>;

// `number` converted to `dtype`.
Number rounded(Number number, DType dtype);

// Where each element lies in memory.
std::vector<int64_t> offsets_of(const Shape& sizes, const Shape& strides);

Elements evaluate(const Op& primitive, const ValueMap<Elements>& known);

}  // namespace fulmen::testing
