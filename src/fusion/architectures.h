#pragma once

// What GPUs can do. 90 stands for sm_90, and 0 for one that is not known.
namespace fulmen::fusion {

// Before it, generated kernels multiply half-precision numbers one at a time.
inline constexpr int kFirstWithTensorCoreKernels = 80;

// Before it, blocks cannot share the keys of one query.
inline constexpr int kFirstWithClusters = 90;

inline bool predates(int architecture, int first) { return architecture != 0 && architecture < first; }

}  // namespace fulmen::fusion
