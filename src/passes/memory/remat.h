#pragma once

#include "ir/trace.h"

namespace fulmen {

// A flat forward trace and its backward after CSE over both, so that backward reuses what forward computes.
struct JointTrace {
  Trace forward;   // Dead code stays, since backward may want it.
  Trace backward;  // Its outputs are the gradients that are not zero.
};
JointTrace join_traces(const Trace& forward, const Trace& backward);

// The forward values to keep for backward: a minimum cut by bytes, with cheap ops recomputed behind it.
// Keeping an input is free, unless it is among those that must be `copied`. Those in `kept` are never recomputed.
Values choose_saved_values(const JointTrace& joint, const ValueSet& copied, const ValueSet& kept);

// Backward as a function of the saved values and then the cotangents. Recomputation comes just before its use.
Trace close_backward(const JointTrace& joint, const Values& saved);

}  // namespace fulmen
