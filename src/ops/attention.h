#pragma once

#include <limits>

#include "ops/subtrace.h"

namespace fulmen::ops {

// softmax(score(queries @ keys.mT * scale), over the keys that `mask` shows) @ values. A query that sees no key gives
// 0. Its results are the output, [batch, heads, queries, features of a value], and if asked for the log-sum-exp. While
// its body is there, that has the ops by which PyTorch computes it.
extern const OpInfo kAttention;

// Gives the gradients of the queries, the keys and the values, and then in float32 those of `differentiated`.
extern const OpInfo kAttentionBackward;

// The arguments of both ops.
struct Attention {
  enum Dim : uint8_t { kBatch, kHeads, kPositions, kFeatures };

  Value queries, keys, values;  // Neighbouring heads of the queries may share one of the keys and values.
  double scale = 1;
  std::optional<Subtrace> score;  // (score, batch, head, query, key) to a score, in the math type.
  std::optional<Subtrace> mask;   // (batch, head, query, key) to whether that query sees that key.
  double dropout = 0;

  // Whether the mask works by adding `fill`, so that a NaN or an infinity in a hidden key or value reaches the output.
  // PyTorch gives cuDNN a finite one, and a query from which every key is hidden then sees them all.
  bool spreads_nans = false;
  double fill = -std::numeric_limits<double>::infinity();

  // Whether the keys and values after the last that a query sees are known to be finite, and so need not be read.
  bool has_padding = false;

  // Whether the program computes and normalises every score itself. It then has no `mask`: its score function lowers
  // what is hidden, and however far it lowers a query's scores, their differences still count.
  bool is_written_out = false;
  bool gives_nan_if_blind = false;  // For a query whose scores are all -inf, as a plain softmax does.

  Value sinks;  // [batch, heads, queries, 1]: one more score, which has no value.

  // Dropout as the program has drawn it: a weight is kept where this tensor is true, and is then scaled.
  Value kept;
  double kept_scale = 1;

  // The log-sum-exp of each query's scores is [batch, heads, queries], in the math type. For a query that sees no key
  // it is -inf on a GPU, and 0 on the CPU. If it `has_split_lse`, it is the sum of two such planes: beside a huge
  // score, which the second then holds, the rest would be lost.
  bool gives_lse = false;

  // [batch, keys]: the place in the batch of the keys and values at which each one is, if that is not the query's own.
  Value rows;

  Value output, lse, output_gradient, lse_gradient;  // Of kAttentionBackward. The last is empty if it is zero.
  Dims differentiated;                               // The captures of `score` that need a gradient.

  static Attention of(const Op& op);
  Args args() const;

  bool is_backward() const { return static_cast<bool>(output); }
  bool is_causal() const;
  bool has_split_lse() const { return is_written_out && score; }
  Shape score_sizes() const {
    return {queries.size(kBatch), queries.size(kHeads), queries.size(kPositions), keys.size(kPositions)};
  }

  // Of all its products at the likely sizes, as if nothing were masked.
  double flops() const;

  // The tensor of which `score` adds one element, or `mask` reads one, if that is all it does. It broadcasts to the
  // scores.
  Value dense_bias() const;
  Value dense_mask() const;
};

inline bool is_attention(const Op& op) { return op.is(kAttention) || op.is(kAttentionBackward); }

// Declares batch, head, query and key.
Values index_parameters(SubtraceBuilder& f);

// A query sees the keys up to its own position.
const Subtrace& causal_mask();

// The functions for which `dense_mask` and `dense_bias` give this tensor.
Subtrace reading_mask(const Value& mask);
Subtrace adding_bias(const Value& bias);

}  // namespace fulmen::ops
