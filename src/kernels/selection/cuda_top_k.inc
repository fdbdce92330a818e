// The `kCount` largest or smallest elements of short rows. A warp takes a row, and gives each of them to one thread.
// Equal elements end in the order that PyTorch's kernels give them.
template <class E, int kLength, int kCount, bool kIsLargest, bool kIsSorted>
struct fm_top_k {
  typedef typename E::Stored T;
  static constexpr int kHeld = (kLength + 31) / 32;
  static constexpr u32 kWarp = 0xFFFFFFFF;

  // Higher for those that are preferred. A NaN is above everything, and -0 is below 0.
  FM_INLINE u32 key_of(float x) {
    const u32 key = x != x ? 0xFFFFFFFF : fm_bits(x) ^ (fm_bits(x) >> 31 ? 0xFFFFFFFF : 0x80000000);
    return kIsLargest ? key : ~key;
  }

  FM_INLINE bool precedes(float x, float y) { return kIsLargest ? x > y || (x != x && y == y) : x < y || (y != y && x == x); }

  FM_INLINE bool exists(int held) { return held * 32 + threadIdx.x % 32 < kLength; }

  // Gives the last key that is taken, and the number of those that are above it.
  FM_INLINE u32 find_last(const u32 (&keys)[kHeld], i32& above) {
    u32 last = 0;
    above = 0;
#pragma unroll 1
    for (bool is_first = true;; is_first = false) {
      u32 next = 0, equal = 0;
#pragma unroll
      for (int n = 0; n < kHeld; ++n) next = max(next, exists(n) && (is_first || keys[n] < last) ? keys[n] : 0);
      last = __reduce_max_sync(kWarp, next);
#pragma unroll
      for (int n = 0; n < kHeld; ++n) equal += exists(n) && keys[n] == last;
      equal = __reduce_add_sync(kWarp, equal);
      if (above + equal >= kCount) return last;
      above += equal;
    }
  }

  // A bitonic network. Threads beyond the count have an index of -1, and end last.
  FM_INLINE void sort(float& value, i32& index) {
    const u32 lane = threadIdx.x % 32;
#pragma unroll
    for (int size = 2; size <= 32; size *= 2) {
#pragma unroll
      for (int distance = size / 2; distance > 0; distance /= 2) {
        const float other = __shfl_xor_sync(kWarp, value, distance);
        const i32 other_index = __shfl_xor_sync(kWarp, index, distance);
        const bool is_in_order = lane & distance ? (precedes(other, value) && other_index >= 0) || index < 0
                                                 : (precedes(value, other) && index >= 0) || other_index < 0;
        if (is_in_order == ((lane & size) != 0)) value = other, index = other_index;
      }
    }
  }

  // `chosen` is the warp's own shared memory.
  FM_INLINE void run(const T* row, T* values, i64* indices, i32 (&chosen)[32]) {
    const u32 lane = threadIdx.x % 32;
    u32 keys[kHeld];
#pragma unroll
    for (int n = 0; n < kHeld; ++n) keys[n] = exists(n) ? key_of(E::widen(row[n * 32 + lane])) : 0;
    i32 next_above = 0, next_equal;
    const u32 last = find_last(keys, next_equal);
#pragma unroll
    for (int n = 0; n < kHeld; ++n) {
      const bool is_above = exists(n) && keys[n] > last, is_equal = exists(n) && keys[n] == last;
      const u32 above = __ballot_sync(kWarp, is_above), equal = __ballot_sync(kWarp, is_equal);
      const i32 place = (is_above ? next_above : next_equal) + __popc((is_above ? above : equal) & ((1u << lane) - 1));
      if ((is_above || is_equal) && place < kCount) chosen[place] = n * 32 + lane;
      next_above += __popc(above), next_equal += __popc(equal);
    }
    __syncwarp();
    i32 index = lane < kCount ? chosen[lane] : -1;
    if constexpr (kIsSorted && kCount > 1) {
      float value = E::widen(row[max(index, 0)]);
      sort(value, index);
    }
    if (lane < kCount) values[lane] = row[index], indices[lane] = index;
  }
};
