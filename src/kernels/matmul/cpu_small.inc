// Matmuls with a few rows on the CPU.
#include "kernels/device/cpu_vectors.inc"

// A weight of floats, contiguous along the depth.
template <int kDepth>
struct fm_dense {
  const float* values;
  i64 stride;

  // Reads `kCount` rows side by side. `use(k, lanes, weights)` gets a vector of each, with that many lanes in use.
  template <int kCount, class Use> __attribute__((always_inline)) void read(const i64 (&rows)[kCount], Use use) const {
    auto step = [&](i32 k, auto lanes) __attribute__((always_inline)) {
      fm_floats weights[kCount];
      fm_each<kCount>(FM_EACH(n) { weights[n.value] = fm_load<fm_floats, decltype(lanes)::value * 4>(values + rows[n.value] * stride + k); });
      use(k, lanes, weights);
    };
#pragma GCC unroll 1
    for (i32 k = 0; k + kWidth <= kDepth; k += kWidth) step(k, fm_constant<kWidth>());
    if constexpr (kDepth % kWidth != 0) step(kDepth / kWidth * kWidth, fm_constant<kDepth % kWidth>());
  }
};

struct fm_bias {
  const float* values;
  i64 row_stride, column_stride;
};

// The columns from `begin` to `end` of a matmul, in tiles whose sums stay in registers.
template <int kRows, int kColumns, int kDepth, class Weight>
FM_INLINE void fm_multiply(const Weight weight, const float* input, fm_bias bias, float* result, i64 begin, i64 end) {
  constexpr int kMostDown = kWidth == 16 ? 8 : 4, kPasses = (kRows + kMostDown - 1) / kMostDown;
  constexpr int kDown = (kRows + kPasses - 1) / kPasses, kAcross = kWidth == 16 && kDown <= 2 ? 4 : 2;
  for (i64 first = begin; first < end && first < kColumns; first += kAcross) {
    i64 columns[kAcross];
    fm_each<kAcross>(FM_EACH(n) { columns[n.value] = fm_minimum<i64>(first + n.value, kColumns - 1); });
    for (i32 pass = 0; pass < kPasses; ++pass) {
      const i64 top = fm_minimum(pass * kDown, kRows - kDown);
      fm_floats sums[kDown * kAcross] = {};
      weight.read(columns, [&](i32 k, auto lanes, const fm_floats* weights) __attribute__((always_inline)) {
        fm_each<kDown * kAcross>(FM_EACH(n) {
          const fm_floats x = fm_load<fm_floats, decltype(lanes)::value * 4>(input + (top + n.value / kAcross) * kDepth + k);
          sums[n.value] = fm_multiply_add(x, weights[n.value % kAcross], sums[n.value]);
        });
      });
      fm_each<kDown * kAcross>(FM_EACH(n) {
        const i64 row = top + n.value / kAcross, column = columns[n.value % kAcross];
        const float sum = fm_collapse<float>(sums[n.value], [](auto x, auto y) { return x + y; });
        result[row * kColumns + column] = sum + (bias.values == nullptr ? 0 : bias.values[row * bias.row_stride + column * bias.column_stride]);
      });
    }
  }
}
