// Matmuls of any size on the CPU. A block of the left matrix stays in the L2 cache, a narrow panel of the right
// one in the L1 cache, and a tile of the result in registers. kBlockRows, kTaskColumns and kScratchBytes are given.
#include "kernels/device/cpu_blocks.inc"

constexpr int kBlockDepth = 256, kUnrolled = kWidth == 16 ? 4 : 8;
constexpr int kLine = 16;  // Floats in a cache line.
constexpr int kBlockStride = kBlockDepth + kLine;
constexpr int kMostStreamedRows = 4, kNarrowTileRows = 8;
static_assert(kBlockRows % kTileRows == 0 && kBlockRows % kNarrowTileRows == 0 && kTaskColumns % kPanelWidth == 0);

// Walks over the cache lines of a panel, to fetch them while the panel before it is multiplied.
struct fm_fetcher {
  const float* line;
  i64 stride;
  i32 lines_of_run, runs, position = 0;

  fm_fetcher(const fm_matrix panel, i32 depth) : line(panel.values) {
    const bool by_rows = panel.column_stride == 1;
    stride = by_rows ? panel.row_stride : panel.column_stride;
    runs = by_rows ? depth : kPanelWidth;
    lines_of_run = ((by_rows ? kPanelWidth : depth) + kLine - 1) / kLine;
  }

  __attribute__((always_inline)) void step() {
    if (runs == 0) return;
    __builtin_prefetch(line + position * kLine, 0, 2);
    if (++position == lines_of_run) position = 0, line += stride, --runs;
  }
};

// Stores the product of some rows of a block and a panel, plus `start`, whose columns are contiguous.
template <int kRows>
FM_INLINE void fm_multiply_tile(const float* block, const float* panel, i64 depth, const float* start, i64 start_stride,
                                float* result, i64 stride, fm_fetcher& fetcher) {
  fm_floats sums[kRows * kTileVectors] = {};
  auto step = [&](i64 k) __attribute__((always_inline)) {
    fm_floats right[kTileVectors];
    fm_each<kTileVectors>(FM_EACH(n) { right[n.value] = *(const fm_floats*)(panel + k * kPanelWidth + n.value * kWidth); });
    fm_each<kRows * kTileVectors>(FM_EACH(n) {
      const fm_floats left = block[n.value / kTileVectors * kBlockStride + k] - fm_floats{};
      sums[n.value] = fm_multiply_add(left, right[n.value % kTileVectors], sums[n.value]);
    });
  };
  fm_each<kRows>(FM_EACH(n) { __builtin_prefetch(result + n.value * stride, 1); });
  i64 k = 0;
  // A single row waits for each of its sums anyway.
  for (; kRows > 1 && k + kUnrolled <= depth; k += kUnrolled) {
    fetcher.step();
    fm_each<kUnrolled>(FM_EACH(n) { step(k + n.value); });
  }
  for (; k < depth; ++k) step(k);
  fm_each<kRows * kTileVectors>(FM_EACH(n) {
    constexpr int row = n.value / kTileVectors, column = n.value % kTileVectors * kWidth;
    fm_put(result + row * stride + column, sums[n.value] + fm_load<fm_floats, 64>(start + row * start_stride + column));
  });
}

static __attribute__((noinline)) void fm_multiply_panel(const float* block, const float* panel, i64 rows, i64 depth,
                                                        const float* start, i64 start_stride, float* result, i64 stride,
                                                        fm_fetcher fetcher) {
  fm_each_tile(rows, [&](i64 row, auto count) __attribute__((always_inline)) {
    fm_multiply_tile<count.value>(block + row * kBlockStride, panel, depth, start + row * start_stride, start_stride,
                                  result + row * stride, stride, fetcher);
  });
}

struct fm_scratch {
  float panel[kBlockDepth * kPanelWidth];
  float edge[kBlockRows * kPanelWidth];  // Stands in for a panel of the result that is too narrow.
  float block[kBlockRows * kBlockStride];
};
static_assert(sizeof(fm_scratch) <= kScratchBytes);

// For a last panel that one vector covers. It computes whole tiles, into the edge.
static __attribute__((noinline)) void fm_multiply_narrow_panel(fm_scratch& scratch, i64 rows, i64 depth, fm_matrix start) {
  for (i64 row = rows; row % kNarrowTileRows != 0; ++row) fm_clear(scratch.block + row * kBlockStride, depth);
  for (i64 row = 0; row < rows; row += kNarrowTileRows) {
    const float* block = scratch.block + row * kBlockStride;
    fm_floats sums[kNarrowTileRows] = {};
    for (i64 k = 0; k < depth; ++k) {
      const fm_floats right = *(const fm_floats*)(scratch.panel + k * kPanelWidth);
      fm_each<kNarrowTileRows>(FM_EACH(n) { sums[n.value] = fm_multiply_add(block[n.value * kBlockStride + k] - fm_floats{}, right, sums[n.value]); });
    }
    fm_each<kNarrowTileRows>(FM_EACH(n) {
      fm_put(scratch.edge + (row + n.value) * kPanelWidth, sums[n.value] + fm_load<fm_floats, 64>(start.at(row + n.value, 0)));
    });
  }
}

// Some rows and columns of a matmul. The rows of `result` are contiguous.
struct fm_matmul {
  fm_matrix left, right, bias;
  float* result;
  i64 stride, rows, columns, depth;
};

// Up to kBlockRows rows.
FM_INLINE void fm_multiply_block(const fm_matmul& p, fm_scratch& scratch) {
  const i64 passes = (p.depth + kBlockDepth - 1) / kBlockDepth, most = ((p.depth + passes - 1) / passes + 7) / 8 * 8;
  for (i64 k = 0; k < p.depth; k += most) {
    const i64 count = fm_minimum(most, p.depth - k);
    fm_copy_block(scratch.block, kBlockStride, p.left.from(0, k), p.rows, count);
    for (i64 column = 0; column < p.columns; column += kPanelWidth) {
      const i64 width = fm_minimum<i64>(kPanelWidth, p.columns - column);
      const bool is_whole = width == kPanelWidth, is_last = column + width == p.columns;
      if (!is_whole) fm_clear(scratch.panel, count * kPanelWidth);  // Subnormal leftovers would be slow.
      fm_copy_block(scratch.panel, kPanelWidth, p.right.from(k, column), count, width);
      fm_matrix start = k == 0 ? p.bias.from(0, column) : fm_matrix{p.result + column, p.stride, 1};
      if (k == 0 && p.bias.values == kZeros) {
        start = {kZeros, 0, 1};
      } else if (!is_whole || start.column_stride != 1) {
        fm_copy_block(scratch.edge, kPanelWidth, start, p.rows, width);
        start = {scratch.edge, kPanelWidth, 1};
      }
      if (width <= kWidth) {
        fm_multiply_narrow_panel(scratch, p.rows, count, start);
      } else {
        fm_multiply_panel(scratch.block, scratch.panel, p.rows, count, start.values, start.row_stride,
                          is_whole ? p.result + column : scratch.edge, is_whole ? p.stride : kPanelWidth,
                          fm_fetcher(is_last ? p.right.from(k + count, 0) : p.right.from(k, column + kPanelWidth), count));
      }
      if (!is_whole) fm_copy_block(p.result + column, p.stride, {scratch.edge, kPanelWidth, 1}, p.rows, width);
    }
  }
}

// With few rows the time goes into reading the right matrix, so these two read it once, in its own order.
FM_INLINE void fm_add_dot_products(const fm_matmul& p) {
  constexpr int kTogether = 8;
  for (i64 first = 0; first < p.columns; first += kTogether) {
    const float* right[kTogether];
    fm_each<kTogether>(FM_EACH(n) { right[n.value] = p.right.at(0, fm_minimum<i64>(first + n.value, p.columns - 1)); });
    for (i64 row = 0; row < p.rows; ++row) {
      const float* left = p.left.at(row, 0);
      fm_floats sums[kTogether] = {};
      i64 k = 0;
      for (; k + kWidth <= p.depth; k += kWidth) {
        const fm_floats x = fm_load<fm_floats, 64>(left + k);
        fm_each<kTogether>(FM_EACH(n) { sums[n.value] = fm_multiply_add(x, fm_load<fm_floats, 64>(right[n.value] + k), sums[n.value]); });
      }
      fm_floats kept[kTogether];
      fm_each<kTogether>(FM_EACH(n) { kept[n.value] = sums[n.value]; });
      for (i64 n = 0; n < kTogether && first + n < p.columns; ++n) {
        float sum = fm_collapse<float>(kept[n], [](auto x, auto y) { return x + y; });
        for (i64 rest = k; rest < p.depth; ++rest) sum += left[rest] * *p.right.at(rest, first + n);
        p.result[row * p.stride + first + n] += sum;
      }
    }
  }
}

template <int kTogether> FM_INLINE void fm_add_scaled_rows(const fm_matmul& p, i64 k) {
  for (i64 row = 0; row < p.rows; ++row) {
    float* result = p.result + row * p.stride;
    const float* right = p.right.at(k, 0);
    const i64 stride = p.right.row_stride, columns = p.columns;
    fm_floats left[kTogether];
    fm_each<kTogether>(FM_EACH(n) { left[n.value] = *p.left.at(row, k + n.value) - fm_floats{}; });
    i64 column = 0;
    for (; column + kWidth <= columns; column += kWidth) {
      fm_floats sum = {};
      fm_each<kTogether>(FM_EACH(n) { sum = fm_multiply_add(left[n.value], fm_load<fm_floats, 64>(right + n.value * stride + column), sum); });
      fm_put(result + column, fm_load<fm_floats, 64>(result + column) + sum);
    }
    for (; column < columns; ++column) {
      float sum = 0;
      for (i64 n = 0; n < kTogether; ++n) sum += *p.left.at(row, k + n) * right[n * stride + column];
      result[column] += sum;
    }
  }
}

FM_INLINE void fm_multiply_part(const fm_matmul& p, fm_scratch& scratch) {
  const bool has_dot_products = p.left.column_stride == 1 && p.right.row_stride == 1;
  const bool is_streamed = p.rows <= kMostStreamedRows && (has_dot_products || p.right.column_stride == 1);
  if (!is_streamed && p.depth != 0) return fm_multiply_block(p, scratch);
  fm_copy_block(p.result, p.stride, p.bias, p.rows, p.columns);
  if (has_dot_products) return fm_add_dot_products(p);
  i64 k = 0;
  for (; k + 8 <= p.depth; k += 8) fm_add_scaled_rows<8>(p, k);
  for (; k < p.depth; ++k) fm_add_scaled_rows<1>(p, k);
}

// A task is kTaskColumns columns of a block. `numbers` has the rows, columns and depth, and then the buffer, offset and
// strides of the left matrix, the right one, the bias and the result.
FM_INLINE void fm_multiply_tasks(void* const* buffers, const i64* numbers, void* scratch, i64 begin, i64 end) {
  auto matrix = [&](i32 position) {
    const i64* its = numbers + 3 + 4 * position;
    return its[0] < 0 ? fm_matrix{kZeros, 0, 0} : fm_matrix{(const float*)buffers[its[0]] + its[1], its[2], its[3]};
  };
  const i64 rows = numbers[0], columns = numbers[1];
  const i64 blocks = (rows + kBlockRows - 1) / kBlockRows, across = (columns + kTaskColumns - 1) / kTaskColumns;
  const i64 block_rows = ((rows + blocks - 1) / blocks + kTileRows - 1) / kTileRows * kTileRows;
  while (begin < end) {
    const i64 row = begin / across * block_rows, column = begin % across * kTaskColumns;
    const i64 tasks = fm_minimum(end - begin, across - begin % across);
    fm_multiply_part({matrix(0).from(row, 0), matrix(1).from(0, column), matrix(2).from(row, column),
                      (float*)matrix(3).at(row, column), columns, fm_minimum(block_rows, rows - row),
                      fm_minimum(tasks * kTaskColumns, columns - column), numbers[2]},
                     *(fm_scratch*)scratch);
    begin += tasks;
  }
}
