// Blocks of float matrices on the CPU. The sums of a tile stay in registers, and a panel is as wide as a tile.
#include "kernels/device/cpu_vectors.inc"

constexpr int kTileRows = kWidth == 16 ? 8 : 6, kTileVectors = 2, kPanelWidth = kTileVectors * kWidth;

static const float kZeros[kPanelWidth] = {};  // For a product that is added to nothing.

typedef float fm_eight __attribute__((vector_size(32)));

struct fm_matrix {
  const float* values;
  i64 row_stride, column_stride;

  const float* at(i64 row, i64 column) const { return values + row * row_stride + column * column_stride; }
  fm_matrix from(i64 row, i64 column) const { return {at(row, column), row_stride, column_stride}; }
};

template <class V> FM_INLINE void fm_put(float* address, V vector) { __builtin_memcpy(address, &vector, sizeof(V)); }

FM_INLINE void fm_clear(float* values, i64 count) {
  for (i64 n = 0; n < count; n += kWidth) fm_put(values + n, fm_floats{});
}

#if __has_builtin(__builtin_shufflevector)
#define FM_SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define FM_SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (int __attribute__((vector_size(32)))){__VA_ARGS__})
#endif

FM_INLINE void fm_transpose_eight(float* to, i64 to_stride, const float* from, i64 from_stride) {
  fm_eight a[8], b[8];
  fm_each<8>(FM_EACH(n) { a[n.value] = fm_load<fm_eight, 32>(from + n.value * from_stride); });
  fm_each<4>(FM_EACH(n) {
    b[2 * n.value] = FM_SHUFFLE(a[2 * n.value], a[2 * n.value + 1], 0, 8, 1, 9, 4, 12, 5, 13);
    b[2 * n.value + 1] = FM_SHUFFLE(a[2 * n.value], a[2 * n.value + 1], 2, 10, 3, 11, 6, 14, 7, 15);
  });
  fm_each<4>(FM_EACH(n) {
    constexpr int first = n.value / 2 * 4 + n.value % 2;
    a[2 * n.value] = FM_SHUFFLE(b[first], b[first + 2], 0, 1, 8, 9, 4, 5, 12, 13);
    a[2 * n.value + 1] = FM_SHUFFLE(b[first], b[first + 2], 2, 3, 10, 11, 6, 7, 14, 15);
  });
  fm_each<4>(FM_EACH(n) {
    fm_put(to + n.value * to_stride, FM_SHUFFLE(a[n.value], a[n.value + 4], 0, 1, 2, 3, 8, 9, 10, 11));
    fm_put(to + (n.value + 4) * to_stride, FM_SHUFFLE(a[n.value], a[n.value + 4], 4, 5, 6, 7, 12, 13, 14, 15));
  });
}

// Copies into contiguous rows. The last eight rows or columns may overlap those before them.
static __attribute__((noinline)) void fm_copy_block(float* to, i64 stride, const fm_matrix from, i64 rows, i64 columns) {
  const i64 last_row = rows - 8, last_column = columns - 8;
  if (from.column_stride == 1 && last_column >= 0) {
    for (i64 row = 0; row < rows; ++row) {
      for (i64 column = 0; column < last_column; column += 8)
        fm_put(to + row * stride + column, fm_load<fm_eight, 32>(from.values + row * from.row_stride + column));
      fm_put(to + row * stride + last_column, fm_load<fm_eight, 32>(from.at(row, last_column)));
    }
  } else if (from.row_stride == 1 && last_row >= 0 && last_column >= 0) {
    for (i64 j = 0; j < columns; j += 8) {
      for (i64 i = 0; i < rows; i += 8) {
        const i64 row = fm_minimum(i, last_row), column = fm_minimum(j, last_column);
        fm_transpose_eight(to + row * stride + column, stride, from.at(row, column), from.column_stride);
      }
    }
  } else {
    for (i64 row = 0; row < rows; ++row) {
      for (i64 column = 0; column < columns; ++column) to[row * stride + column] = *from.at(row, column);
    }
  }
}

// Calls `multiply(row, count)` for each tile of these rows. Its count is a constant.
template <class F> FM_INLINE void fm_each_tile(i64 rows, F multiply) {
  i64 row = 0;
  for (; row + kTileRows <= rows; row += kTileRows) multiply(row, fm_constant<kTileRows>());
  for (; row + 2 <= rows; row += 2) multiply(row, fm_constant<2>());
  if (row < rows) multiply(row, fm_constant<1>());
}
