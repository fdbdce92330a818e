#pragma once

#include "ops/subtrace.h"

// A score function that reads an element for each score would spend most of its time on those loads. So a tensor that
// several heads or batches share is first copied into the order in which threads hold their scores. See `fm_place`.
namespace fulmen::kernels::flash {

struct TiledCapture {
  Value tensor;
  int query_dim, key_dim;

  // The others, in their order.
  Dims outer_dims() const;

  // As [outer dimensions, groups of lines, groups of places, 256].
  Value copy(Builder& b, bool is_by_keys) const;
};

// Those of a score function or of its derivative, for scores of these sizes.
std::vector<TiledCapture> tiled_captures(const Subtrace& function, const Shape& score_sizes);

}  // namespace fulmen::kernels::flash
