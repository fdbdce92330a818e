#pragma once

#include "ops/tensor.h"

// What the ops that read at indices share with those that write there.
namespace fulmen::ops {

// An int32 or int64 index as an int64 in [0, size). One that `wraps` may count from the end.
Term checked_index(Builder& b, const Value& index, const Expr& size, const char* error, bool wraps = false);

// The indices of `x[i, :, j]`, checked and broadcast, as one index into the dimensions that they select from.
struct MergedIndex {
  MergedIndex(Builder& b, const Value& x, const Values& indices);

  bool is_adjacent() const { return indexed.back() - indexed.front() + 1 == std::ssize(indexed); }

  Dims indexed, others;
  Value position;
};

// A list of indices along `dim`, repeated along the other dimensions of these sizes.
Value index_along(Builder& b, const Value& index, int dim, const Shape& sizes);

}  // namespace fulmen::ops
