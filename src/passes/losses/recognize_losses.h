#pragma once

#include "ir/builder.h"

namespace fulmen {

// Whether `recognize_losses` could find anything.
bool may_have_cross_entropy(const Trace& trace, const std::function<bool(Device)>& is_fused);

// Rewrites a log-softmax followed by a likelihood as a kCrossEntropy. Losses that are taken over the slices of one
// tensor and then joined become one. Composites without a derivative rule are opened.
Trace recognize_losses(const Trace& trace, const ValueSet& active, const std::function<bool(Device)>& is_fused);

// The values from which a kCrossEntropy takes its logits, by casts, copies and views alone.
ValueSet logit_sources(const Trace& trace);

// Appends the copy that gives an existing value the elements of a new one.
void define_as(Builder& b, const Value& existing, const Value& computed);

}  // namespace fulmen
