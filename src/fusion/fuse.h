#pragma once

#include "ir/trace.h"

namespace fulmen::fusion {

// Whether generated code can compute this primitive.
bool is_fusible(const Op& op);

// For the Hopper matmul.
struct MatmulTarget {
  int multiprocessors = 0;  // 0 if the library is to keep every product.
  bool is_forced = false;   // Whether it takes all that it can, however slowly.
};

struct Machine {
  int architecture = 0;       // 90 for sm_90, or 0 if it is not known.
  int product_threads = 0;    // The threads that a CPU product must keep busy to be fused, or 0 if none is to be.
  bool has_cublaslt = false;  // Whether the runtime calls it without PyTorch.
  bool has_cpu_attention = false;
  bool has_faster_cpu_tiles = false;  // Than the library's, so that attention gains even if it skips nothing.
  MatmulTarget matmul;
};

// Replaces the fusible primitives on enabled devices with fusions, each of which is one kernel.
//
// `trace` is flat and functional, apart from the writes at its end. A fusion's arguments are stored tensors and
// never views. Its results are to be allocated by the caller, with the strides of their types. Views that a
// library op or an output needs stay in the trace, and their roots are stored.
//
// Sizes that are equal must be the same expression. Nothing is assumed of their values.
//
// A fusion may also do an update of an input in place: see `Fusion::destinations`. For inference on a GPU, fusions
// take over matrix products of a few rows and attention for a few queries.
Trace fuse(const Trace& trace, const std::function<bool(Device)>& enabled, bool is_inference = false,
           Machine machine = {});

// Whether the op changes an input while other ops, which may fail, are still to run.
bool writes_early(const Op& op);

}  // namespace fulmen::fusion
