#include "kernels/device/cpu_packed.inc"

template <class P, class T, class Narrow>
FM_INLINE void fm_unpack(const fm_packed<P> matrix, T* result, i64 begin, i64 end, Narrow narrow) {
  for (i64 row = begin; row < end; ++row) {
    matrix.read({row}, [&](i32 k, auto lanes, const fm_floats* weights) __attribute__((always_inline)) {
      T* const stored = result + row * P::kDepth + k;
      if constexpr (sizeof(T) == 4) {
        __builtin_memcpy(stored, weights, lanes.value * 4);
      } else {
        alignas(64) float wide[kWidth];
        __builtin_memcpy(wide, weights, sizeof(wide));
#pragma omp simd
        for (i32 l = 0; l < decltype(lanes)::value; ++l) stored[l] = narrow(wide[l]);
      }
    });
  }
}
