#pragma once

#include "base/number_format.h"
#include "ir/op.h"

namespace fulmen::ops {

// (codes, scales, factor or None, format, block, depth, dtype): the matrix that packed codes stand for.
// It stays whole until fusion, which decodes it inside a product or by a kernel of its own.
extern const OpInfo kUnpack;

// (the arguments of a kUnpack but the last, x, bias or None): `linear` with that weight, which is never stored.
extern const OpInfo kPackedLinear;

// The first six arguments of either.
struct PackedMatrix {
  explicit PackedMatrix(const Args& args);

  static constexpr size_t kArguments = 6;
  Value codes, scales, factor;
  Packing packing;
  int64_t rows, depth;
};

}  // namespace fulmen::ops
