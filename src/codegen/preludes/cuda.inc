// The start of every CUDA kernel. It includes no header: NVRTC declares the math functions by itself.

#define FM_INLINE static __device__ __forceinline__
typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;

FM_INLINE u32 fm_bits(float x) { return __float_as_uint(x); }
FM_INLINE float fm_float(u32 bits) { return __uint_as_float(bits); }
FM_INLINE double fm_double(u64 bits) { return __longlong_as_double((i64)bits); }

FM_INLINE u32 fm_high_product(u32 a, u32 b) { return __umulhi(a, b); }
FM_INLINE u64 fm_high_product(u64 a, u64 b) { return __umul64hi(a, b); }

// CUDA 12.1 is the first to know that sm_89 has instructions for FP8.
#define FM_CONVERTS_FP8 (__CUDA_ARCH__ >= (__CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1201 ? 890 : 900))

// A half is held as the float of the same value, and is rounded before it is packed.
FM_INLINE float fm_unpack_bf16(u16 x) { return fm_float((u32)x << 16); }
FM_INLINE u16 fm_pack_bf16(float x) { return (u16)(fm_bits(x) >> 16); }
#if __CUDA_ARCH__ >= 800
FM_INLINE u32 fm_pair_bf16(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
FM_INLINE float fm_round_bf16(float x) { return fm_float(fm_pair_bf16(0, x)); }
#else
FM_INLINE float fm_round_bf16(float x) {
  return fm_float(x != x ? 0x7FC00000 : (fm_bits(x) + 0x7FFF + (fm_bits(x) >> 16 & 1)) & 0xFFFF0000);
}
FM_INLINE u32 fm_pair_bf16(float low, float high) {
  return fm_bits(fm_round_bf16(high)) | fm_pack_bf16(fm_round_bf16(low));
}
#endif

FM_INLINE float fm_unpack_f16(u16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x));
  return wide;
}
FM_INLINE u16 fm_pack_f16(float x) {
  u16 narrow;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow) : "f"(x));
  return narrow;
}
FM_INLINE float fm_round_f16(float x) { return fm_unpack_f16(fm_pack_f16(x)); }

#define FM_NAMED(name, builtin)                                \
  FM_INLINE float fm_##name(float x) { return builtin##f(x); } \
  FM_INLINE double fm_##name(double x) { return builtin(x); }
#define FM_UNARY(name) FM_NAMED(name, name)
#define FM_BINARY(name)                                                  \
  FM_INLINE float fm_##name(float a, float b) { return name##f(a, b); } \
  FM_INLINE double fm_##name(double a, double b) { return name(a, b); }
FM_NAMED(abs, fabs) FM_NAMED(round, rint) FM_UNARY(floor) FM_UNARY(ceil) FM_UNARY(trunc) FM_UNARY(sqrt) FM_UNARY(rsqrt)
FM_UNARY(exp) FM_UNARY(exp2) FM_UNARY(expm1) FM_UNARY(log) FM_UNARY(log2) FM_UNARY(log10) FM_UNARY(log1p)
FM_UNARY(erf) FM_UNARY(erfc) FM_UNARY(sin) FM_UNARY(cos) FM_UNARY(tan) FM_UNARY(asin) FM_UNARY(acos) FM_UNARY(atan)
FM_UNARY(sinh) FM_UNARY(cosh) FM_UNARY(tanh) FM_UNARY(asinh) FM_UNARY(acosh) FM_UNARY(atanh)
FM_BINARY(fmod) FM_BINARY(pow) FM_BINARY(atan2) FM_BINARY(copysign)

#if __CUDA_ARCH__ >= 800
FM_INLINE float fm_maximum(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
FM_INLINE float fm_minimum(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#endif

FM_INLINE float fm_cheap_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
FM_INLINE float fm_cheap_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
FM_INLINE float fm_rough_sigmoid(float x) { return fm_cheap_reciprocal(fm_cheap_exp2(x * -1.44269504f) + 1); }

// It is within 7e-6 of its value from -2.8 up, and within 2e-4 down to where
// that leaves float's range. The polynomial is a minimax fit of log2(erfc(t)) / t, and keeps falling beyond.
FM_INLINE float fm_rough_erf_plus_one(float x) {
  const float t = fabsf(x);
  float p = fmaf(-3.74126543e-08f, t, 2.06660866e-06f);
  p = fmaf(p, t, -4.9168586e-05f);
  p = fmaf(p, t, 0.000668458117f);
  p = fmaf(p, t, -0.00583222415f);
  p = fmaf(p, t, 0.0350232124f);
  p = fmaf(p, t, -0.153506666f);
  p = fmaf(p, t, -0.91659528f);
  p = fmaf(p, t, -1.62813592f);
  const float tail = fm_cheap_exp2(p * t);
  return x < 0 ? tail : 2 - tail;
}

// A selection in bits, which no compiler takes for a maximum or a minimum. On sm_90 and later, ptxas joins two of
// those into one instruction of three operands, and then loses the negation of one of them.
FM_INLINE i32 fm_blend(bool condition, i32 a, i32 b) {
  i32 mask = -(i32)condition;
  asm("" : "+r"(mask));
  return (a & mask) | (b & ~mask);
}
#define FM_EXTREMA(T)                                                   \
  FM_INLINE T fm_maximum(T a, T b) { return (T)fm_blend(a > b, a, b); } \
  FM_INLINE T fm_minimum(T a, T b) { return (T)fm_blend(a < b, a, b); }
FM_EXTREMA(i8) FM_EXTREMA(i16) FM_EXTREMA(i32)

// Neighbouring elements, moved in accesses of `kAlignment` bytes. Narrow ones stay packed in registers.
template <class T, int kLanes, int kAlignment, bool kIsPacked = sizeof(T) < 4 && kAlignment >= 4>
struct alignas(kAlignment) fm_vector {
  T items[kLanes];
  __device__ T get(int lane) const { return items[lane]; }
  __device__ void set(int lane, T item) { items[lane] = item; }
  __device__ void set_bf16(int lane, float item) { items[lane] = fm_pack_bf16(fm_round_bf16(item)); }
};
template <class T, int kLanes, int kAlignment>
struct alignas(kAlignment) fm_vector<T, kLanes, kAlignment, true> {
  static constexpr int kPerWord = 4 / sizeof(T), kBits = 8 * sizeof(T);
  u32 words[kLanes / kPerWord];
  __device__ T get(int lane) const { return (T)(words[lane / kPerWord] >> lane % kPerWord * kBits); }
  // Lanes are set in order.
  __device__ void set(int lane, T item) {
    u32 bits = ((u32)item & ((1u << kBits) - 1)) << lane % kPerWord * kBits;
    words[lane / kPerWord] = lane % kPerWord == 0 ? bits : words[lane / kPerWord] | bits;
  }
  // Rounds two floats with one instruction. The first waits in the word that they will share.
  __device__ void set_bf16(int lane, float item) {
    u32& word = words[lane / 2];
    word = lane % 2 == 0 ? fm_bits(item) : fm_pair_bf16(fm_float(word), item);
  }
};

// Gives every one of a row's threads their total. They are a power of two within a warp, or whole warps.
template <int kThreads, class T, class F>
FM_INLINE T fm_across_row(T value, u64* scratch, F combine) {
#pragma unroll
  for (int distance = (kThreads < 32 ? kThreads : 32) / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(0xFFFFFFFF, value, distance));
  }
  if constexpr (kThreads > 32) {
    T* totals = (T*)scratch;
    __syncthreads();
    if (threadIdx.x % 32 == 0) totals[threadIdx.x / 32] = value;
    __syncthreads();
    totals += threadIdx.x / kThreads * (kThreads / 32);
    value = totals[0];
#pragma unroll
    for (int warp = 1; warp < kThreads / 32; ++warp) value = combine(value, totals[warp]);
  }
  return value;
}

// One thread's part of sum(exp(x - max(x))), relative to the largest element that it has seen.
template <int kLanes>
struct fm_exp_sum {
  float largest = fm_float(0xFF800000), sum = 0, waiting[kLanes];

  // Lanes are added in order.
  __device__ void add(int lane, float x) {
    waiting[lane] = x;
    if (lane != kLanes - 1) return;
    float earlier = largest;
#pragma unroll
    for (int l = 0; l < kLanes; ++l) largest = fmaxf(largest, waiting[l]);
    float shift = largest == fm_float(0xFF800000) ? 0 : largest;
    float part = expf(waiting[0] - shift);
#pragma unroll
    for (int l = 1; l < kLanes; ++l) part += expf(waiting[l] - shift);
    sum = fmaf(sum, expf(earlier - shift), part);
  }

  template <int kThreads>
  __device__ float total(u64* scratch) const {
    float overall = fm_across_row<kThreads>(largest, scratch, [](float x, float y) { return fmaxf(x, y); });
    return fm_across_row<kThreads>(sum * expf(largest - overall), scratch, [](float x, float y) { return x + y; });
  }
};

// fm_across_row for each lane, where a row's threads are `kRows` apart in the block and a power of two in number.
template <int kThreads, int kRows, int kLanes, class T, class F>
FM_INLINE void fm_across_column(T (&values)[kLanes], u64* scratch, F combine) {
  T* totals = (T*)scratch;
  constexpr int kBlock = kThreads * kRows;
  if constexpr (kBlock == 32) {
#pragma unroll
    for (int l = 0; l < kLanes; ++l) {
#pragma unroll
      for (int distance = 16; distance >= kRows; distance /= 2) values[l] = combine(values[l], (T)__shfl_xor_sync(0xFFFFFFFF, values[l], distance));
    }
    return;
  }
  __syncthreads();
#pragma unroll
  for (int l = 0; l < kLanes; ++l) totals[l * kBlock + threadIdx.x] = values[l];
#pragma unroll
  for (int distance = kBlock / 2; distance >= kRows; distance /= 2) {
    __syncthreads();
    if (threadIdx.x >= distance) continue;
#pragma unroll
    for (int l = 0; l < kLanes; ++l) {
      values[l] = combine(values[l], totals[l * kBlock + threadIdx.x + distance]);
      totals[l * kBlock + threadIdx.x] = values[l];
    }
  }
  __syncthreads();
#pragma unroll
  for (int l = 0; l < kLanes; ++l) values[l] = totals[l * kBlock + threadIdx.x % kRows];
}

// Combines the values of a block's `kRows` rows of threads, place by place.
template <int kThreads, int kRows, int kCount, class T, class F>
FM_INLINE void fm_into_first_row(T (&values)[kCount], u64* scratch, F combine) {
  constexpr int kOthers = kThreads * (kRows - 1);
  T* totals = (T*)scratch + threadIdx.x;
  __syncthreads();
#pragma unroll
  for (int n = 0; n < kCount; ++n) {
    if (threadIdx.x >= kThreads) totals[n * kOthers - kThreads] = values[n];
  }
  __syncthreads();
  if (threadIdx.x >= kThreads) return;
#pragma unroll
  for (int n = 0; n < kCount; ++n) {
#pragma unroll
    for (int row = 0; row < kRows - 1; ++row) values[n] = combine(values[n], totals[n * kOthers + row * kThreads]);
  }
}

static __device__ __noinline__ void fm_fail_index() {
  __assertfail("index out of range", "fulmen", 0, "generated kernel", 1);
}
