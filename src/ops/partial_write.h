#pragma once

#include "ir/op.h"

namespace fulmen {

// Some elements of a tensor, as `as_strided` would select them. Dimensions of size one have the stride 0.
struct TensorPart {
  Shape sizes;
  Shape strides;
  Expr offset;  // From the tensor's first element.

  bool operator==(const TensorPart&) const = default;
};

// What `view` shows of its root, given the views that lead to it. Nothing if only PyTorch knows.
std::optional<TensorPart> part_shown(const std::vector<OpRef>& path, const Value& view);

// Of a kUpdateView or a kWriteView.
TensorPart part_written(const Op& update);

// For an in-place operator that changes only the elements that indices or a mask select: how many of the arguments
// after its first say which. Otherwise 0.
size_t selector_count(std::string_view target);

}  // namespace fulmen
