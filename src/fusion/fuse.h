#pragma once

#include "fusion/look_alikes.h"
#include "kernels/template.h"

namespace fulmen::fusion {

// Replaces the fusible primitives on enabled devices, and the ops that templates win, with fusions, each of which is
// one kernel.
//
// `trace` is flat and functional, apart from the writes at its end. A fusion's arguments are stored tensors and
// never views. Its results are to be allocated by the caller, with the strides of their types. Views that a
// library op or an output needs stay in the trace, and their roots are stored.
//
// Sizes that are equal must be the same expression. Nothing is assumed of their values.
//
// A fusion may also do an update of an input in place: see `Fusion::destinations`.
//
// `earlier` is as for `generalize_look_alikes`.
Trace fuse(const Trace& trace, const kernels::Options& options, EarlierTraces earlier = EarlierTraces::kIgnored);

// The `preparations` and then `fuse`, for a caller that keeps no log.
Trace prepare_and_fuse(Trace trace, const kernels::Options& options = {});

// Whether the op changes an input while other ops, which may fail, are still to run.
bool writes_early(const Op& op);

}  // namespace fulmen::fusion
