#pragma once

namespace fulmen::kernels {

// The OpenMP runtime that PyTorch has loaded. Its threads are already running, and others would fight them for cores.
struct OpenMp {
  void (*parallel)(void (*body)(void*), void* data, unsigned threads, unsigned flags);
  int (*thread_number)();
  int (*team_size)();
};

// Null if there is none, or if this is a forked child in which it would wait for its parent's threads.
const OpenMp* usable_openmp();

}  // namespace fulmen::kernels
