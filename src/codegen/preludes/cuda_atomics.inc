// The updates of a scatter.

// Replaces an element with `update` of it. One that is narrower than a word leaves the rest of its word as it is.
template <class Word, class T, class F>
FM_INLINE void fm_update_word(T* address, F update) {
  Word* word = (Word*)((u64)address / sizeof(Word) * sizeof(Word));
  const int shift = (u64)address % sizeof(Word) * 8;
  for (Word seen = *(volatile Word*)word;;) {
    Word bits = seen >> shift;
    T element;
    memcpy(&element, &bits, sizeof(T));
    element = update(element);
    memcpy(&bits, &element, sizeof(T));
    const Word wanted = seen ^ (bits ^ seen >> shift) << shift;
    if (wanted == seen) return;
    const Word found = atomicCAS(word, seen, wanted);
    if (found == seen) return;
    seen = found;
  }
}

template <class T, class F>
FM_INLINE void fm_atomic_update(T* address, F update) {
  if constexpr (sizeof(T) == 8) {
    fm_update_word<u64>(address, update);
  } else {
    fm_update_word<u32>(address, update);
  }
}

FM_INLINE void fm_atomic_add(float* address, float x) { atomicAdd(address, x); }
FM_INLINE void fm_atomic_add(double* address, double x) { atomicAdd(address, x); }
FM_INLINE void fm_atomic_add(i32* address, i32 x) { atomicAdd(address, x); }
FM_INLINE void fm_atomic_add(i64* address, i64 x) { atomicAdd((u64*)address, (u64)x); }

FM_INLINE void fm_atomic_add_f16(u16* address, u16 x) {
#if __CUDA_ARCH__ >= 700
  asm volatile("red.global.add.noftz.f16 [%0], %1;" : : "l"(address), "h"(x));
#else
  fm_atomic_update(address, [=](u16 old) { return fm_pack_f16(fm_unpack_f16(old) + fm_unpack_f16(x)); });
#endif
}

FM_INLINE void fm_atomic_add_bf16(u16* address, u16 x) {
#if __CUDA_ARCH__ >= 900
  asm volatile("red.global.add.noftz.bf16 [%0], %1;" : : "l"(address), "h"(x));
#else
  fm_atomic_update(address, [=](u16 old) { return fm_pack_bf16(fm_round_bf16(fm_unpack_bf16(old) + fm_unpack_bf16(x))); });
#endif
}

// Only for sm_90 and later.
template <int kLanes, int kAlignment>
FM_INLINE void fm_atomic_add(float* address, const fm_vector<float, kLanes, kAlignment>& vector) {
  constexpr int kWidth = kAlignment / sizeof(float);
#pragma unroll
  for (int l = 0; l < kLanes; l += kWidth) {
    float* part = address + l;
    const float* x = vector.items + l;
    if constexpr (kWidth == 4) {
      asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" : : "l"(part), "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]));
    } else if constexpr (kWidth == 2) {
      asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" : : "l"(part), "f"(x[0]), "f"(x[1]));
    } else {
      atomicAdd(part, x[0]);
    }
  }
}
