// The start of every CPU kernel. It includes no header, and has no branches, so that loops over lanes vectorise.

#define FM_INLINE static inline __attribute__((always_inline))
typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;

FM_INLINE u32 fm_bits(float x) { return __builtin_bit_cast(u32, x); }
FM_INLINE float fm_float(u32 bits) { return __builtin_bit_cast(float, bits); }
FM_INLINE double fm_double(u64 bits) { return __builtin_bit_cast(double, bits); }

FM_INLINE u32 fm_high_product(u32 a, u32 b) { return (u32)((u64)a * b >> 32); }
FM_INLINE u64 fm_high_product(u64 a, u64 b) { return (u64)((unsigned __int128)a * b >> 64); }

// A selection in bits. Given `?:`, GCC moves the operands into branches and may then fail to vectorise.
template <class T> FM_INLINE T fm_blend(bool condition, T a, T b) { return b ^ ((a ^ b) & (T)-(i64)condition); }
FM_INLINE float fm_blend(bool condition, float a, float b) {
  return fm_float(fm_blend(condition, fm_bits(a), fm_bits(b)));
}
FM_INLINE double fm_blend(bool condition, double a, double b) {
  return fm_double(fm_blend(condition, __builtin_bit_cast(u64, a), __builtin_bit_cast(u64, b)));
}

// As in common.inc, whose `?:` would turn several clamps into branches. On doubles, GCC 13 does better with that.
FM_INLINE float fm_maximum(float a, float b) { return fm_blend(a != a, a, fm_blend(a > b, a, b)); }
FM_INLINE float fm_minimum(float a, float b) { return fm_blend(a != a, a, fm_blend(a < b, a, b)); }

// A half is held as the float of the same value, and is rounded before it is packed.
FM_INLINE float fm_unpack_bf16(u16 x) { return fm_float((u32)x << 16); }
FM_INLINE u16 fm_pack_bf16(float x) { return (u16)(fm_bits(x) >> 16); }
FM_INLINE float fm_round_bf16(float x) {
  u32 rounded = (fm_bits(x) + 0x7FFF + (fm_bits(x) >> 16 & 1)) & 0xFFFF0000;
  return fm_float(fm_blend(x != x, 0x7FC00000u, rounded));
}

FM_INLINE float fm_unpack_f16(u16 x) {
  u32 size = x & 0x7FFFu;
  u32 normal = (size << 13) + (size >= 0x7C00 ? 224u << 23 : 112u << 23);
  u32 subnormal = fm_bits((float)(i32)size * 0x1p-24f);
  return fm_float((size < 0x400 ? subnormal : normal) | (x & 0x8000u) << 16);
}
FM_INLINE u16 fm_pack_f16(float x) {
  u32 size = fm_bits(x) & 0x7FFFFFFF;
  u32 normal = (size - (size >= 255u << 23 ? 224u << 23 : 112u << 23)) >> 13;
  u32 subnormal = fm_bits(fm_float(size) + 0.5f) & 0x3FF;
  return (u16)((size < 113u << 23 ? subnormal : normal) | (fm_bits(x) >> 16 & 0x8000));
}
FM_INLINE float fm_round_f16(float x) {
  // Adding a number whose last bit is worth the half's last bit makes the hardware round.
  float size = __builtin_fabsf(x);
  u32 exponent = fm_bits(size < 65536.0f ? size : 65536.0f) & 0x7F800000;
  float shifter = fm_float((exponent < 113u << 23 ? 113u << 23 : exponent) + (13u << 23));
  float rounded = size + shifter - shifter;
  return __builtin_copysignf(rounded > 65504.0f ? __builtin_inff() : rounded, x);
}

#define FM_BUILTIN(name, builtin)                                        \
  FM_INLINE float fm_##name(float x) { return __builtin_##builtin##f(x); } \
  FM_INLINE double fm_##name(double x) { return __builtin_##builtin(x); }
FM_BUILTIN(abs, fabs)
FM_BUILTIN(floor, floor)
FM_BUILTIN(ceil, ceil)
FM_BUILTIN(trunc, trunc)
FM_BUILTIN(round, rint)
FM_BUILTIN(sqrt, sqrt)
FM_INLINE float fm_copysign(float a, float b) { return __builtin_copysignf(a, b); }
FM_INLINE double fm_copysign(double a, double b) { return __builtin_copysign(a, b); }
template <class T> FM_INLINE T fm_rsqrt(T x) { return 1 / fm_sqrt(x); }

// When the most aligned array of a leaf function is optimised away, GCC 12 misplaces the others but keeps the aligned
// stores to them. This one cannot be optimised away.
FM_INLINE void fm_align_frame() {
  alignas(64) char anchor[64];
  __asm__ volatile("" : "=m"(anchor));
}

FM_INLINE i32 fm_opaque_zero() {
  i32 zero = 0;
  __asm__("" : "+r"(zero));
  return zero;
}

// Where a task starts, if `count` vectors are spread evenly over `tasks`.
FM_INLINE i64 fm_share(i64 task, i64 count, i64 tasks) { return task * (count / tasks) + task * (count % tasks) / tasks; }

// Where the part of a vector that starts at `first` ends, if it may not span `cut`.
template <class T> FM_INLINE T fm_cut(T first, T cut, T last) { return first < cut && cut < last ? cut : last; }

#if defined(__AVX512F__)
#define FM_VECTOR_BYTES 64
#elif defined(__AVX__)
#define FM_VECTOR_BYTES 32
#else
#define FM_VECTOR_BYTES 16
#endif

// Combines the two halves of a vector until one element is left.
template <class T, class V, class F> FM_INLINE T fm_collapse(V whole, F combine) {
  if constexpr (sizeof(V) == 2 * sizeof(T)) {
    return combine((T)whole[0], (T)whole[1]);
  } else {
    typedef T Half __attribute__((vector_size(sizeof(V) / 2)));
    Half halves[2];
    __builtin_memcpy(halves, &whole, sizeof(V));
    return fm_collapse<T>(combine(halves[0], halves[1]), combine);
  }
}

// Combines the first `count` lanes, which are at least one, in four vectors of running totals.
template <class T, class F> FM_INLINE T fm_across_lanes(const T* lanes, i32 count, T identity, F combine) {
  typedef T Vector __attribute__((vector_size(FM_VECTOR_BYTES), aligned(sizeof(T)), may_alias));
  typedef T Total __attribute__((vector_size(FM_VECTOR_BYTES)));
  constexpr i32 width = FM_VECTOR_BYTES / sizeof(T);
  const Vector* vectors = (const Vector*)lanes;
  const i32 whole = count / width;
  T result = identity;
  if (whole > 0) {
    Total a = vectors[0];
    i32 k = 1;
    if (whole >= 4) {
      Total b = vectors[1], c = vectors[2], d = vectors[3];
      for (k = 4; k + 4 <= whole; k += 4) {
        a = combine(a, (Total)vectors[k]), b = combine(b, (Total)vectors[k + 1]);
        c = combine(c, (Total)vectors[k + 2]), d = combine(d, (Total)vectors[k + 3]);
      }
      a = combine(combine(a, b), combine(c, d));
    }
    for (; k < whole; ++k) a = combine(a, (Total)vectors[k]);
    result = fm_collapse<T>(a, combine);
  }
  for (i32 l = whole * width; l < count; ++l) result = combine(result, lanes[l]);
  return result;
}
