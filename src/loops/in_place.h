#pragma once

#include "ir/builder.h"

namespace fulmen::loops {

// `placed(source, strides, offset)` is `source`, which its kernel stores with these strides into another tensor.
// In `placed(source, strides, position, size, stride)` the offset is `stride` times an index in [0, size).
// The keyword `into` names that tensor if an earlier update gives it, or if `source` reads the elements that it
// replaces.
extern const OpInfo kPlaced;

// Such a kernel visits each element once, and does nothing else.
bool needs_own_kernel(const Op& op);

// `commit(destination, placed)` names that tensor, and is its result. The kernel that stores `placed` absorbs it.
extern const OpInfo kCommit;

// The attachment of a kCommit that stands for another op.
struct Replaced : Attachment {
  OpRef op;
};

// Rewrites in-place updates of a view, or of one position that a tensor gives, as those two ops. They must be as
// `restore_mutation` leaves them. Updates of several positions, which may repeat, stay with PyTorch.
Trace place_updates(const Trace& trace, const std::function<bool(Device)>& enabled);

// A kWrite as a trace of those two ops.
Trace place_write(const Op& write, Trace empty);

}  // namespace fulmen::loops
