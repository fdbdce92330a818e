#pragma once

#include "ir/trace.h"

namespace fulmen {

// Where large logits are made only for a kCrossEntropy, makes them a chunk of rows at a time. So that they are not
// made again, forward also finds the projection's gradients, which backward scales. The result has first derivatives
// only.
Trace chunk_losses(const Trace& trace, const ValueSet& active);

}  // namespace fulmen
