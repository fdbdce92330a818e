#pragma once

#include "ops/tensor.h"

namespace fulmen::ops {

// (logits, labels, class_weights, 0, ignore_index, label_smoothing): the unreduced loss of each row of a matrix.
// Logits and weights are of a math type. Forward and backward each read the logits once and store no log-softmax.
extern const OpInfo kCrossEntropy;

// For the arguments of a kCrossEntropy, a column with whether each row counts.
Term is_counted(Builder& b, const Args& args);

// Logits as a kCrossEntropy takes them.
Value own_logits(Builder& b, const Value& logits);

// `cross_entropy_loss` on class indices, with a result of the math type. The arguments have been checked.
Value wide_cross_entropy(Builder& b, const Args& args);

}  // namespace fulmen::ops
