// What kernels use on every device. Follows the device's own prelude, which has the floating-point overloads.

template <class T> FM_INLINE T fm_floor(T x) { return x; }
template <class T> FM_INLINE T fm_ceil(T x) { return x; }
template <class T> FM_INLINE T fm_trunc(T x) { return x; }
template <class T> FM_INLINE T fm_round(T x) { return x; }
template <class T> FM_INLINE T fm_abs(T x) { return x < 0 ? (T)(0 - (u64)x) : x; }
template <class T> FM_INLINE T fm_sign(T x) { return (T)((x > (T)0 ? 1 : 0) - (x < (T)0 ? 1 : 0)); }
template <class T> FM_INLINE T fm_fmod(T a, T b) { return a % b; }
template <class T> FM_INLINE T fm_bitwise_not(T x) { return ~x; }
FM_INLINE bool fm_bitwise_not(bool x) { return !x; }

// NaN wins. These also serve for the CPU's vector types.
template <class T> FM_INLINE T fm_maximum(T a, T b) { T larger = a > b ? a : b; return a != a ? a : larger; }
template <class T> FM_INLINE T fm_minimum(T a, T b) { T smaller = a < b ? a : b; return a != a ? a : smaller; }

template <class T> FM_INLINE T fm_pow(T base, T exponent) {
  if ((i64)exponent < 0) return base == (T)1 || base == (T)-1 ? ((exponent & 1) != 0 ? base : (T)1) : (T)0;
  u64 result = 1;
  for (u64 square = (u64)base, bits = (u64)exponent; bits != 0; square *= square, bits >>= 1) {
    if ((bits & 1) != 0) result *= square;
  }
  return (T)result;
}

// One word of Philox4x32-10. Neighbouring lanes ask for words of one counter, and the compiler shares the rounds.
FM_INLINE i64 fm_philox(u64 seed, u64 counter, u64 stream, i64 word) {
  u32 key0 = (u32)seed, key1 = (u32)(seed >> 32);
  u32 x0 = (u32)counter, x1 = (u32)(counter >> 32), x2 = (u32)stream, x3 = (u32)(stream >> 32);
#ifdef __CUDA_ARCH__
#pragma unroll
#endif
  for (int round = 0; round < 10; ++round, key0 += 0x9E3779B9, key1 += 0xBB67AE85) {
    u64 first = (u64)x0 * 0xD2511F53, second = (u64)x2 * 0xCD9E8D57;
    x0 = (u32)(second >> 32) ^ x1 ^ key0, x1 = (u32)second;
    x2 = (u32)(first >> 32) ^ x3 ^ key1, x3 = (u32)first;
  }
  return word == 0 ? x0 : word == 1 ? x1 : word == 2 ? x2 : x3;
}

// Index arithmetic. The first two pairs are for numerators that are not negative.
FM_INLINE i32 fm_quot(i32 a, u32 b) { return (i32)((u32)a / b); }
FM_INLINE i32 fm_rem(i32 a, u32 b) { return (i32)((u32)a % b); }
FM_INLINE i64 fm_quot(i64 a, u64 b) { return (i64)((u64)a / b); }
FM_INLINE i64 fm_rem(i64 a, u64 b) { return (i64)((u64)a % b); }

// A divisor that is known only at launch.
template <class T, class U> struct fm_divisor { T value; U multiplier; i32 shift; };
FM_INLINE fm_divisor<i32, u32> fm_divisor_i32(i32 value, u32 multiplier, i32 shift) { return {value, multiplier, shift}; }
FM_INLINE fm_divisor<i64, u64> fm_divisor_i64(i64 value, u64 multiplier, i32 shift) { return {value, multiplier, shift}; }
template <class A, class T, class U> FM_INLINE T fm_quot(A a, fm_divisor<T, U> b) {
  return (T)(fm_high_product((U)a << 1, b.multiplier) >> b.shift);
}
template <class A, class T, class U> FM_INLINE T fm_rem(A a, fm_divisor<T, U> b) { return a - fm_quot(a, b) * b.value; }

template <class T, class D> FM_INLINE T fm_floor_quot(T a, D b) { return a < 0 ? ~fm_quot(~a, b) : fm_quot(a, b); }
template <class T> FM_INLINE T fm_floor_rem(T a, i64 b) { return a - fm_floor_quot(a, b) * (T)b; }
template <class A, class T, class U> FM_INLINE T fm_floor_rem(A a, fm_divisor<T, U> b) {
  return a - fm_floor_quot(a, b) * b.value;
}
