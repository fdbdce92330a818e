#pragma once

#include <optional>

#include "ir/builder.h"
#include "passes/uses.h"

namespace fulmen {

// Logits as `activation(features @ weight.T + bias)`, with every rearrangement of rows moved onto the features.
struct Projection {
  const Op* product = nullptr;
  Value bias;
  std::vector<const Op*> activation;  // Elementwise ops on one tensor, such as casts and a soft cap.
  std::function<Value(Builder&)> features;

  Value weight(Builder& b) const;  // [classes, width]
  Value stored_weight() const;
  Expr width() const;
};

class ProjectionFinder {
 public:
  ProjectionFinder(const SoleUses& uses, const ValueSet& active) : uses_(uses), active_(active) {}

  // Nothing unless the logits, and all the values on the way to them, have just one use.
  std::optional<Projection> find(const Value& logits, int class_dim) const;

  // Whether they differ in their features alone.
  bool are_alike(const Projection& a, const Projection& b) const;

  bool is_same(const Value& a, const Value& b) const;

 private:
  std::optional<Projection> of_join(const Op& join, int class_dim) const;
  std::optional<Projection> of_biased(const Op& add, int class_dim) const;
  std::optional<Projection> of_view(const Op& view, int class_dim) const;
  std::optional<Projection> of_operand(const Op& op, const Value& operand, int class_dim) const;

  const SoleUses& uses_;
  const ValueSet& active_;
};

}  // namespace fulmen
