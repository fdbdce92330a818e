#pragma once

#include "ops/prims.h"

// The primitives that combine elements as a reduction does, but keep the dimension. Their results are contiguous.
// They belong to the library family, so that no pass recomputes them or takes them for elementwise work.
namespace fulmen::prims {

// (x, dim, reduction, is_reversed): each element combined with all before it along `dim`, or else with all after it.
// The reduction is "sum", "prod" or "logsumexp", and x has elements of 32 bits or more.
extern const OpInfo kPrefixScan;

// (base, dim, index, source, reduction): base, with each element of source combined into the one that index names.
// The reduction is "sum", "amax" or "amin". The indices are int64, known to be in range, and have the sizes of source.
// Its other dimensions are no longer than those of base.
extern const OpInfo kScatterReduce;

// Only combines the elements of a scan.
extern const OpInfo kLogSumExp;

const OpInfo& reduction_named(const Arg& name);

// The value that a reduction leaves unchanged.
Arg identity_of(const OpInfo& reduction, DType dtype);

// Half types and narrow integers are widened for the scan, and stay wide.
Value scan(Builder& b, const OpInfo& reduction, const Value& x, int dim, bool is_reversed = false);

// Gives the gradient of `d[0]`, whose scan with kLogSumExp is the op's result.
void give_log_sum_exp_gradient(Backward& d, int dim, bool is_reversed);

}  // namespace fulmen::prims
