// A warp's product of a 16 x 16 tile and a 16 x 8 one (mma.sync), on any GPU.

template <class T, int kCount> struct fm_array { T at[kCount]; };

#if __CUDA_ARCH__ >= 800
#define FM_MMA(E, type)                                                                                        \
  FM_INLINE void fm_mma(E, float (&sums)[4], const u32* low, const u32* high, const u32* weights) {            \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "     \
        "{%8, %9}, {%0, %1, %2, %3};"                                                                          \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                           \
        : "r"(low[0]), "r"(high[0]), "r"(low[1]), "r"(high[1]), "r"(weights[0]), "r"(weights[1]));             \
  }
FM_MMA(fm_bf16, "bf16") FM_MMA(fm_f16, "f16")
#else
// The same product by shuffles.
template <class E>
__device__ __noinline__ fm_array<float, 4> fm_half_mma(fm_array<float, 4> sums, u32 low, u32 high, u32 weights) {
  for (int n = 0; n < 4; ++n) {
    for (int k = 0; k < 4; ++k) {
      u32 a = __shfl_sync(0xFFFFFFFF, n < 2 ? low : high, threadIdx.x % 32 / 4 * 4 + k);
      u32 b = __shfl_sync(0xFFFFFFFF, weights, (threadIdx.x % 4 * 2 + n % 2) * 4 + k);
      sums.at[n] = fmaf(E::widen((u16)a), E::widen((u16)b), fmaf(E::widen(a >> 16), E::widen(b >> 16), sums.at[n]));
    }
  }
  return sums;
}
template <class E>
FM_INLINE void fm_mma(E, float (&sums)[4], const u32* low, const u32* high, const u32* weights) {
  fm_array<float, 4> all = {{sums[0], sums[1], sums[2], sums[3]}};
  for (int half = 0; half < 2; ++half) all = fm_half_mma<E>(all, low[half], high[half], weights[half]);
  for (int n = 0; n < 4; ++n) sums[n] = all.at[n];
}
#if __CUDA_ARCH__ >= 750
FM_INLINE void fm_mma(fm_f16, float (&sums)[4], const u32* low, const u32* high, const u32* weights) {
  for (int half = 0; half < 2; ++half) {
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                 : "r"(low[half]), "r"(high[half]), "r"(weights[half]));
  }
}
#endif
#endif
