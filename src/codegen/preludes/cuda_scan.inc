// One step of a scan, in which each of a row's threads brings a vector. They are a power of two within a warp, or the
// whole block. `total` is what came before this step, and is the same in all of them.
template <int kThreads, bool kIsReversed, int kLanes, class T, class F>
FM_INLINE void fm_scan_row(T (&values)[kLanes], T& total, u64* scratch, F combine) {
  constexpr int kWidth = kThreads < 32 ? kThreads : 32;
  constexpr int kFirst = kIsReversed ? kLanes - 1 : 0, kStep = kIsReversed ? -1 : 1;
#pragma unroll
  for (int l = 1; l < kLanes; ++l)
    values[kFirst + l * kStep] = combine(values[kFirst + (l - 1) * kStep], values[kFirst + l * kStep]);

  const int place = threadIdx.x % kWidth;
  T through = values[kLanes - 1 - kFirst];  // From the warp's first thread of this row to this one.
#pragma unroll
  for (int distance = 1; distance < kWidth; distance *= 2) {
    const T earlier = __shfl_up_sync(0xFFFFFFFF, through, distance, kWidth);
    if (place >= distance) through = combine(earlier, through);
  }

  T before = total;
  if constexpr (kThreads > 32) {
    T* totals = (T*)scratch;
    __syncthreads();
    if (place == 31) totals[threadIdx.x / 32] = through;
    __syncthreads();
#pragma unroll 4
    for (int warp = 0; warp < kThreads / 32; ++warp) {
      if (warp == threadIdx.x / 32) before = total;
      total = combine(total, totals[warp]);
    }
  } else if constexpr (kThreads > 1) {
    total = combine(total, __shfl_sync(0xFFFFFFFF, through, kWidth - 1, kWidth));
  } else {
    total = combine(total, through);
  }
  if constexpr (kThreads > 1) {
    const T earlier = __shfl_up_sync(0xFFFFFFFF, through, 1, kWidth);
    if (place > 0) before = combine(before, earlier);
  }
#pragma unroll
  for (int l = 0; l < kLanes; ++l) values[l] = combine(before, values[l]);
}
