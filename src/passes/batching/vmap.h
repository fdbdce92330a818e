#pragma once

#include "ir/builder.h"

namespace fulmen {

// What random ops do under vmap: raise, draw once for all examples, or draw for each.
enum class Randomness : uint8_t { kError, kSame, kDifferent };

struct Batch {
  Expr size;
  Randomness randomness = Randomness::kError;
};

// An op on one example, and its arguments for the whole batch.
struct MappedOp {
  const Op& op;
  const Batch& batch;
  Args args;
  Dims mapped;  // Among `args.tensors()`, those with the batch as an extra first dimension.
};

// What only PyTorch can do for the pass.
struct PytorchBatching {
  // Appends what PyTorch's own rule does, and gives results that all have the batch dimension.
  std::function<Values(Builder&, const MappedOp&)> apply_rule;

  // A composite, still without body and results, whose derivative is PyTorch's for the op under `torch.vmap`.
  std::function<Op(Builder&, const MappedOp&)> draft_composite;
};

// Appends ops that do for a whole batch what `ops` do for one example. They may write only after all else.
// `batched` has the batch, along dimension 0, for each value that differs between examples, and gains their results.
// Ops that are the same for all examples stay as they are.
void vmap(Builder& b, const std::vector<OpRef>& ops, const Batch& batch, ValueMap<Value>& batched,
          const PytorchBatching& pytorch);

// The sizes of a batch of such values.
Shape batched_sizes(const Expr& count, const Value& example);

}  // namespace fulmen
