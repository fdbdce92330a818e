#pragma once

#include "ir/op.h"

// The two forms in which a kernel can compute a `prims.scatter_reduce`.
namespace fulmen::loops {

// The same arguments. Its kernel goes through the source and updates the base in place, with atomics on a GPU.
// So the base is a temporary that nothing else reads, and has the result's strides.
extern const OpInfo kScatterInto;

// (source, dim, begins, ends, reduction, likely length, order or None): slice `r` of the result along `dim` combines
// the slices `order[begins[r]:ends[r]]` of the source. A segment that ends before it begins is empty.
extern const OpInfo kReduceSegments;

// (indices, rows, padding): the indices sorted as int32, where each came from, and where each row's start and the last
// one's end. Padding comes last. PyTorch runs it.
extern const OpInfo kSortLookups;

}  // namespace fulmen::loops
