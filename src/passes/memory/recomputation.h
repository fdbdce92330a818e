#pragma once

#include "passes/memory/remat.h"

// What `choose_saved_values` and the memory budget share.
namespace fulmen {

// The `checkpoint` of an op inside a region, whose result a selective policy has chosen to save.
constexpr int kSavedByPolicy = -1;

// Estimates, for symbolic sizes.
int64_t likely_elements(const Value& value);
int64_t likely_bytes(const Value& value);

// The values that backward computes again without a second thought. Outside checkpointed regions, none is `kept`.
ValueSet cheap_values(const Trace& forward, const ValueSet& kept = {});

// The dense views of inputs that are updated in parts. Saving one takes a copy of that part, and not of the whole.
ValueSet views_of_updated_inputs(const Trace& flat);

// The price of running an op again, in the unit of a saved byte. An op that has none is never run again.
using Prices = std::unordered_map<const Op*, int64_t>;

// The values to save that make the sum of their bytes and of the prices paid least.
Values cheapest_cut(const JointTrace& joint, const ValueSet& copied, const ValueSet& cheap, const Prices& prices);

}  // namespace fulmen
