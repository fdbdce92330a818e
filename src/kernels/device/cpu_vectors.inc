// Vectors as wide as the processor's, and loops that are unrolled over constants.

constexpr int kWidth = FM_VECTOR_BYTES / 4;
typedef float fm_floats __attribute__((vector_size(FM_VECTOR_BYTES)));
typedef u32 fm_words __attribute__((vector_size(FM_VECTOR_BYTES)));
typedef i32 fm_ints __attribute__((vector_size(FM_VECTOR_BYTES)));

template <int kValue> struct fm_constant { static constexpr int value = kValue; };

// Calls `f` with a constant for each number below `kCount`.
template <int kCount, int kNext = 0, class F> FM_INLINE void fm_each(F f) {
  if constexpr (kNext < kCount) {
    f(fm_constant<kNext>());
    fm_each<kCount, kNext + 1>(f);
  }
}
#define FM_EACH(name) [&](auto name) __attribute__((always_inline))

// Zeros follow the first `kBytes`.
template <class V, int kBytes> FM_INLINE V fm_load(const void* address) {
  V vector = {};
  __builtin_memcpy(&vector, address, kBytes < sizeof(V) ? kBytes : sizeof(V));
  return vector;
}

FM_INLINE fm_floats fm_multiply_add(fm_floats a, fm_floats b, fm_floats c) {
#if FM_VECTOR_BYTES == 64 && __has_builtin(__builtin_ia32_vfmaddps512_mask)
  return __builtin_ia32_vfmaddps512_mask(a, b, c, -1, 4);
#elif FM_VECTOR_BYTES == 32 && defined(__FMA__) && __has_builtin(__builtin_ia32_vfmaddps256)
  return __builtin_ia32_vfmaddps256(a, b, c);
#else
  return a * b + c;
#endif
}
