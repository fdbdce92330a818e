// What every CUDA template starts with.

// Lets the next kernel start, and waits until the previous one has finished and its stores can be seen.
FM_INLINE void fm_await_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The L2 cache sees every store, so what is prefetched into it before that wait is never stale.
FM_INLINE void fm_prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

template <int kThreads, int kBytes>
FM_INLINE void fm_prefetch_together(const void* start) {
#pragma unroll 1
  for (int offset = threadIdx.x * 32; offset < kBytes; offset += kThreads * 32) fm_prefetch((const u8*)start + offset);
}

template <class T> struct fm_strided { T* first; i64 stride; };

// Sixteen bytes of elements.
struct alignas(16) fm_words { u32 at[4]; };

struct fm_f32 {
  typedef float Stored;
  static constexpr int kLanes = 4;
  FM_INLINE float widen(float x) { return x; }
  FM_INLINE float narrow(float x) { return x; }
  FM_INLINE float lane(const fm_words& words, int l) { return fm_float(words.at[l]); }
};
struct fm_bf16 {
  typedef u16 Stored;
  static constexpr int kLanes = 8;
  FM_INLINE float widen(u16 x) { return fm_unpack_bf16(x); }
  FM_INLINE u16 narrow(float x) { return fm_pack_bf16(fm_round_bf16(x)); }
  FM_INLINE float lane(const fm_words& words, int l) {
    return fm_float(l % 2 == 0 ? words.at[l / 2] << 16 : words.at[l / 2] & 0xFFFF0000);
  }
};
struct fm_f16 {
  typedef u16 Stored;
  static constexpr int kLanes = 8;
  FM_INLINE float widen(u16 x) { return fm_unpack_f16(x); }
  FM_INLINE u16 narrow(float x) { return fm_pack_f16(x); }
  FM_INLINE float lane(const fm_words& words, int l) { return widen((u16)(words.at[l / 2] >> l % 2 * 16)); }
};

template <bool kIsAligned, class T>
FM_INLINE fm_words fm_load_words(const T* address) {
  if constexpr (kIsAligned) return *(const fm_words*)address;
  fm_words words;
#pragma unroll
  for (int word = 0; word < 4; ++word) {
    if constexpr (sizeof(T) == 4) words.at[word] = fm_bits(address[word]);
    else words.at[word] = address[2 * word] | (u32)address[2 * word + 1] << 16;
  }
  return words;
}

// For global memory that is read once, and would only push other things out of the L1 cache.
template <bool kIsAligned, class T>
FM_INLINE fm_words fm_stream_words(const T* address) {
#if __CUDA_ARCH__ >= 800
  if constexpr (kIsAligned) {
    fm_words words;
    asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.at[0]), "=r"(words.at[1]), "=r"(words.at[2]), "=r"(words.at[3])
                 : "l"(address));
    return words;
  }
#endif
  return fm_load_words<kIsAligned>(address);
}

// Combines the values of the threads in a warp whose numbers differ by `kFrom`, 2 * `kFrom`, ..., below `kTo`.
template <int kFrom, int kTo, class F>
FM_INLINE float fm_across_lanes(float value, F combine) {
#pragma unroll
  for (int distance = kFrom; distance < kTo; distance *= 2) {
    value = combine(value, __shfl_xor_sync(0xFFFFFFFF, value, distance));
  }
  return value;
}
template <int kFrom, int kTo>
FM_INLINE float fm_sum_lanes(float value) {
  return fm_across_lanes<kFrom, kTo>(value, [](float x, float y) { return x + y; });
}
