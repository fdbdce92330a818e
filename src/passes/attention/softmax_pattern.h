#pragma once

#include "passes/attention/inline_elements.h"
#include "passes/uses.h"

namespace fulmen {

bool is_softmax(const Op& op);

// The parts of a softmax between two batched matmuls. Its tensors are values of the trace, whose dimensions before the
// last two are the batch and the heads in any grouping.
struct SoftmaxPattern {
  struct Operand {
    Value value;
    bool is_transposed = false;  // From [positions, features].
  };

  Shape sizes;  // Batch, heads, queries and keys.
  Operand queries, keys, values;
  double scale = 1;

  Value product;       // The first matmul's result.
  Value scaled, bias;  // What the score function starts from. Only that matmul itself can have added a bias.
  Value scores;        // What it gives.
  const Op* softmax = nullptr;
  Value sinks, kept;
  double kept_scale = 1;
};

class SoftmaxMatcher {
 public:
  SoftmaxMatcher(const Trace& trace, const SoleUses& uses, const ElementInliner& inliner);

  // `output` is the result of the `second` matmul, perhaps reshaped and narrowed. Throws Declined.
  SoftmaxPattern match(const Op& second, const Value& output) const;

 private:
  struct Scaling {
    Value operand;
    double factor;
  };

  void note_softmaxes(const Op& op);
  const Op* plain_maker(const Value& x) const;
  Value before_casts(Value x) const;
  std::optional<Scaling> as_scaling(const Value& x) const;
  std::optional<Scaling> as_dropout_factors(Value x) const;
  Value before_subtracted_maximum(const Value& x) const;
  void match_weights(Value x, SoftmaxPattern& found) const;
  Values path_from_product(const Value& x, const Shape& sizes, ValueSet& seen) const;
  void match_scores(SoftmaxPattern& found) const;
  SoftmaxPattern::Operand match_operand(Value x, bool is_transposed, DType dtype, const Shape& sizes,
                                        double* scale) const;

  const SoleUses& uses_;
  const ElementInliner& inliner_;
  ValueMap<const Op*> softmaxes_;
};

}  // namespace fulmen
