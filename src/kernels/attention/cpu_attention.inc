// Attention and its gradients on the CPU. Each lane of a panel is one query, so softmax never crosses lanes, and
// keys and values are read where they lie. kTaskQueries, kMostFeatures, kLibraryBlock and kScratchBytes are given.
#include "codegen/preludes/cpu_math.inc"
#include "kernels/device/cpu_blocks.inc"

constexpr int kStepKeys = 64;
static_assert(kTaskQueries % kPanelWidth == 0);

#define FM_LANES _Pragma("omp simd") for (i32 l = 0; l < kPanelWidth; ++l)

// The product of any matrix and one that is as wide as a panel. It is stored in `result` or added to it.
static __attribute__((noinline)) void fm_multiply_narrow(const fm_matrix left, i64 rows, i64 depth, const float* right,
                                                         i64 right_stride, float* result, i64 stride, bool adds) {
  fm_each_tile(rows, [&](i64 row, auto count) __attribute__((always_inline)) {
    constexpr int kSums = count.value * kTileVectors;
    fm_floats sums[kSums] = {};
    const float *column = left.at(row, 0), *line = right;
    for (i64 k = 0; k < depth; ++k, column += left.column_stride, line += right_stride) {
      fm_floats vectors[kTileVectors];
      fm_each<kTileVectors>(FM_EACH(n) { vectors[n.value] = *(const fm_floats*)(line + n.value * kWidth); });
      fm_each<kSums>(FM_EACH(n) {
        const fm_floats x = column[n.value / kTileVectors * left.row_stride] - fm_floats{};
        sums[n.value] = fm_multiply_add(x, vectors[n.value % kTileVectors], sums[n.value]);
      });
    }
    float* const tile = result + row * stride;
    const float* const start = adds ? tile : kZeros;
    const i64 start_stride = adds ? stride : 0;
    fm_each<kSums>(FM_EACH(n) {
      constexpr int down = n.value / kTileVectors, across = n.value % kTileVectors * kWidth;
      fm_put(tile + down * stride + across, sums[n.value] + fm_load<fm_floats, 64>(start + down * start_stride + across));
    });
  });
}

FM_INLINE fm_matrix fm_transposed(const fm_matrix m) { return {m.values, m.column_stride, m.row_stride}; }

// Each of the rows becomes a lane. The other lanes are zeros.
FM_INLINE void fm_fill_panel(float* panel, const fm_matrix from, i64 rows, i64 columns) {
  if (rows < kPanelWidth) fm_clear(panel, columns * kPanelWidth);
  fm_copy_block(panel, kPanelWidth, fm_transposed(from), columns, rows);
}

FM_INLINE void fm_empty_panel(const fm_matrix to, const float* panel, i64 rows, i64 columns) {
  fm_copy_block((float*)to.values, to.row_stride, {panel, 1, kPanelWidth}, rows, columns);
}

// A subnormal weight adds nothing, and would slow the products.
FM_INLINE float fm_weight(float x) { return fm_exp(fm_blend(x < -87.0f, -kInfinity<float>, x)); }

struct fm_attention_scratch {
  float queries[kMostFeatures * kPanelWidth], totals[kMostFeatures * kPanelWidth];
  float scores[kStepKeys * kPanelWidth], score_gradients[kStepKeys * kPanelWidth], mask[kStepKeys * kPanelWidth];
  float gradient[kMostFeatures * kPanelWidth];
  float query_rows[kPanelWidth * kMostFeatures], gradient_rows[kPanelWidth * kMostFeatures];
};
static_assert(sizeof(fm_attention_scratch) <= kScratchBytes);

enum { kQueries, kKeys, kValues, kMask, kOutput, kLogSums, kOutputGradient, kQueryGradient, kKeyGradient, kValueGradient };

// `numbers` has these nine, and then the buffer, offset and four strides of each tensor.
struct fm_attention {
  void* const* buffers;
  const i64* numbers;
  const i64 heads = numbers[0], key_heads = numbers[1], queries = numbers[2], keys = numbers[3], features = numbers[4];
  const float scale = fm_float((u32)numbers[5]), fill = fm_float((u32)numbers[8]);
  const bool is_causal = numbers[6] != 0, has_mask = numbers[7] != 0, has_boolean_mask = numbers[7] == 2;

  const i64* layout(i32 tensor) const { return numbers + 9 + 6 * tensor; }

  // One head of a tensor.
  fm_matrix operator()(i32 tensor, i64 batch, i64 head) const {
    const i64* its = layout(tensor);
    return {(const float*)buffers[its[0]] + its[1] + batch * its[2] + head * its[3], its[4], its[5]};
  }
};

// Of contiguous rows that are a multiple of a panel wide.
static __attribute__((noinline)) bool fm_are_finite(const fm_matrix m, i64 rows, i64 columns) {
  fm_floats zeros = {};
  for (i64 row = 0; row < rows; ++row) {
    for (i64 column = 0; column < columns; column += kPanelWidth) {
      fm_floats sum = {};
      fm_each<kTileVectors>(FM_EACH(n) { sum += fm_load<fm_floats, 64>(m.at(row, column + n.value * kWidth)) * 0.0f; });
      zeros += sum;
    }
  }
  bool are_finite = true;
  for (i32 l = 0; l < kWidth; ++l) are_finite &= zeros[l] == 0;
  return are_finite;
}

// Whether the keys or values that a causal panel may skip are finite.
FM_INLINE bool fm_can_skip(const fm_attention& a, i32 tensor, i64 batch, i64 key_head) {
  const i64 seen_by_all = fm_minimum<i64>(kPanelWidth, a.queries);
  return !a.is_causal || fm_are_finite(a(tensor, batch, key_head).from(seen_by_all, 0), a.keys - seen_by_all, a.features);
}

// The queries of one panel. Zero times a NaN is a NaN, so unless all that it `skips` is finite, a panel multiplies the
// same hidden keys that PyTorch does.
struct fm_queries {
  const fm_attention& a;
  i64 batch, head, first;
  const i64 count = fm_minimum<i64>(kPanelWidth, a.queries - first);

  i64 seen_keys(bool skips) const {
    return a.is_causal ? fm_minimum(a.keys, skips ? first + count : (first / kLibraryBlock + 1) * kLibraryBlock) : a.keys;
  }
  fm_matrix rows(i32 tensor) const { return a(tensor, batch, head).from(first, 0); }
  fm_matrix key_rows(i32 tensor, i64 key) const { return a(tensor, batch, head / (a.heads / a.key_heads)).from(key, 0); }
};

// What a boolean mask adds to the scores of some keys, in the memory of `rows`.
FM_INLINE fm_matrix fm_widen_mask(const fm_queries& q, i64 key, i64 keys, float* __restrict rows) {
  const i64* its = q.a.layout(kMask);
  const i64 row_stride = its[4], step = its[5];
  const float fill = q.a.fill;
  const u8* line = (const u8*)q.a.buffers[its[0]] + its[1] + q.batch * its[2] + q.head * its[3] + q.first * row_stride + key * step;
  for (i64 row = 0; row < (row_stride == 0 ? 1 : q.count); ++row, line += row_stride) {
    float* const added = rows + row * kStepKeys;
    if (step == 1) {
      _Pragma("omp simd") for (i32 j = 0; j < (i32)keys; ++j) added[j] = fm_blend(line[j] != 0, 0.0f, fill);
    } else {
      for (i64 j = 0; j < keys; ++j) added[j] = fm_blend(line[j * step] != 0, 0.0f, fill);
    }
  }
  return {rows, row_stride == 0 ? 0 : kStepKeys, 1};
}

FM_INLINE void fm_scale_and_mask(const fm_queries& q, i64 key, i64 keys, fm_attention_scratch& s) {
  const float scale = q.a.scale;
  const fm_matrix mask = q.a.has_boolean_mask ? fm_widen_mask(q, key, keys, s.score_gradients) : q.rows(kMask).from(0, key);
  if (mask.row_stride == 0) {
    for (i64 j = 0; j < keys; ++j) {
      const float added = *mask.at(0, j);
      FM_LANES s.mask[j * kPanelWidth + l] = added;
    }
  } else {
    fm_fill_panel(s.mask, mask, q.count, keys);
  }
  for (i64 n = 0; n < keys * kPanelWidth; n += kPanelWidth) FM_LANES s.scores[n + l] = s.scores[n + l] * scale + s.mask[n + l];
}

// The scaled scores of some keys. A causal query sees none that is later than itself.
FM_INLINE void fm_score(const fm_queries& q, i64 key, i64 keys, fm_attention_scratch& s) {
  fm_multiply_narrow(q.key_rows(kKeys, key), keys, q.a.features, s.queries, kPanelWidth, s.scores, kPanelWidth, false);
  if (q.a.has_mask) return fm_scale_and_mask(q, key, keys, s);
  const float scale = q.a.scale;
  for (i64 j = 0; j < keys; ++j) {
    float* const scores = s.scores + j * kPanelWidth;
    const i32 hidden_lanes = q.a.is_causal ? (i32)fm_maximum<i64>(key + j - q.first, 0) : 0;
    FM_LANES scores[l] = fm_blend(l < hidden_lanes, -kInfinity<float>, scores[l] * scale);
  }
}

// As in PyTorch, a query that sees no key has an output and a log-sum-exp of zero.
FM_INLINE void fm_attend(const fm_queries& q, bool skips, fm_attention_scratch& s) {
  const i64 features = q.a.features, seen_keys = q.seen_keys(skips);
  alignas(64) float highest[kPanelWidth], shift[kPanelWidth], sum[kPanelWidth], factor[kPanelWidth], part[kPanelWidth];
  auto scale_totals = [&]() __attribute__((always_inline)) {
    for (i64 d = 0; d < features; ++d) FM_LANES s.totals[d * kPanelWidth + l] *= factor[l];
  };
  FM_LANES highest[l] = -kInfinity<float>, shift[l] = sum[l] = 0;
  fm_fill_panel(s.queries, q.rows(kQueries), q.count, features);
  if (seen_keys == 0) fm_clear(s.totals, features * kPanelWidth);
  for (i64 key = 0; key < seen_keys; key += kStepKeys) {
    const i64 keys = fm_minimum<i64>(kStepKeys, seen_keys - key);
    fm_score(q, key, keys, s);
    FM_LANES factor[l] = highest[l], part[l] = 0;
    for (i64 j = 0; j < keys; ++j) FM_LANES {
      const float score = s.scores[j * kPanelWidth + l];
      highest[l] = score > highest[l] ? score : highest[l];
    }
    FM_LANES {
      shift[l] = fm_blend(highest[l] == -kInfinity<float>, 0.0f, highest[l]);
      factor[l] = fm_weight(factor[l] - shift[l]);
    }
    for (i64 j = 0; j < keys; ++j) FM_LANES {
      float& score = s.scores[j * kPanelWidth + l];
      part[l] += score = fm_weight(score - shift[l]);
    }
    FM_LANES sum[l] = sum[l] * factor[l] + part[l];
    if (key > 0) scale_totals();
    fm_multiply_narrow(fm_transposed(q.key_rows(kValues, key)), features, keys, s.scores, kPanelWidth, s.totals,
                       kPanelWidth, key > 0);
  }
  FM_LANES {
    const float whole = fm_blend(sum[l] == 0, 1.0f, sum[l]);
    factor[l] = 1 / whole;
    shift[l] += fm_log(whole);
  }
  scale_totals();
  fm_empty_panel(q.rows(kOutput), s.totals, q.count, features);
  if (q.a.layout(kLogSums)[0] >= 0) fm_empty_panel(q.rows(kLogSums), shift, q.count, 1);
}

// Stores the gradient of these queries, and adds their share to those of the keys and values.
FM_INLINE void fm_attention_gradients(const fm_queries& q, bool skips, fm_attention_scratch& s) {
  const i64 features = q.a.features;
  const float scale = q.a.scale;
  alignas(64) float log_sum[kPanelWidth], mean[kPanelWidth] = {};
  fm_copy_block(s.query_rows, features, q.rows(kQueries), q.count, features);
  fm_copy_block(s.gradient_rows, features, q.rows(kOutputGradient), q.count, features);
  fm_fill_panel(s.queries, {s.query_rows, features, 1}, q.count, features);
  fm_fill_panel(s.gradient, {s.gradient_rows, features, 1}, q.count, features);
  fm_fill_panel(s.totals, q.rows(kOutput), q.count, features);
  fm_fill_panel(log_sum, q.rows(kLogSums), q.count, 1);
  for (i64 n = 0; n < features * kPanelWidth; n += kPanelWidth) FM_LANES {
    mean[l] += s.totals[n + l] * s.gradient[n + l];
    s.totals[n + l] = 0;
  }
  // The mean is finite only if the gradient is, and the output, which a hidden value would have reached.
  const i64 seen_keys = q.seen_keys(skips && fm_are_finite({mean, 0, 1}, 1, kPanelWidth));
  for (i64 key = 0; key < seen_keys; key += kStepKeys) {
    const i64 keys = fm_minimum<i64>(kStepKeys, seen_keys - key);
    fm_score(q, key, keys, s);
    fm_multiply_narrow(q.key_rows(kValues, key), keys, features, s.gradient, kPanelWidth, s.score_gradients,
                       kPanelWidth, false);
    for (i64 n = 0; n < keys * kPanelWidth; n += kPanelWidth) FM_LANES {
      s.scores[n + l] = fm_weight(s.scores[n + l] - log_sum[l]);
      s.score_gradients[n + l] = s.scores[n + l] * (s.score_gradients[n + l] - mean[l]) * scale;
    }
    fm_multiply_narrow(fm_transposed(q.key_rows(kKeys, key)), features, keys, s.score_gradients, kPanelWidth,
                       s.totals, kPanelWidth, true);
    auto add_share = [&](const fm_matrix total, const float* weights, const float* rows) __attribute__((always_inline)) {
      for (i64 d = 0; d < features; d += kPanelWidth)
        fm_multiply_narrow({weights, kPanelWidth, 1}, keys, q.count, rows + d, features, (float*)total.at(0, d),
                           total.row_stride, true);
    };
    add_share(q.key_rows(kValueGradient, key), s.scores, s.gradient_rows);
    add_share(q.key_rows(kKeyGradient, key), s.score_gradients, s.query_rows);
  }
  fm_empty_panel(q.rows(kQueryGradient), s.totals, q.count, features);
}

// Early and late queries alternate, so that threads get equal shares of causal work.
FM_INLINE void fm_attend_tasks(void* const* buffers, const i64* numbers, void* scratch, i64 begin, i64 end) {
  const fm_attention a{buffers, numbers};
  const i64 per_head = (a.queries + kTaskQueries - 1) / kTaskQueries;
  for (i64 stop; begin < end; begin = stop) {
    const i64 batch = begin / per_head / a.heads, head = begin / per_head % a.heads;
    stop = fm_minimum(end, (begin / per_head + 1) * per_head);
    // Where the last query sees every value, its output shows whether they are finite, and the head is done again if not.
    const bool checks_later = a.is_causal && stop - begin == per_head && a.queries >= a.keys;
    for (bool skips = checks_later || fm_can_skip(a, kValues, batch, head / (a.heads / a.key_heads));; skips = false) {
      for (i64 turn = begin % per_head; turn <= (stop - 1) % per_head; ++turn) {
        const i64 start = (turn % 2 == 0 ? turn / 2 : per_head - 1 - turn / 2) * kTaskQueries;
        for (i64 first = start; first < start + kTaskQueries && first < a.queries; first += kPanelWidth)
          fm_attend({a, batch, head, first}, skips, *(fm_attention_scratch*)scratch);
      }
      if (!skips || !checks_later || fm_are_finite(a(kOutput, batch, head).from(a.queries - 1, 0), 1, a.features)) break;
    }
  }
}

FM_INLINE void fm_attention_gradient_tasks(void* const* buffers, const i64* numbers, void* scratch, i64 begin, i64 end) {
  const fm_attention a{buffers, numbers};
  const i64 group = a.heads / a.key_heads;
  for (i64 task = begin; task < end; ++task) {
    const i64 batch = task / a.key_heads, key_head = task % a.key_heads;
    const bool skips = fm_can_skip(a, kKeys, batch, key_head);
    for (i64 key = 0; key < a.keys; ++key) {
      fm_clear((float*)a(kKeyGradient, batch, key_head).at(key, 0), a.features);
      fm_clear((float*)a(kValueGradient, batch, key_head).at(key, 0), a.features);
    }
    for (i64 head = key_head * group; head < (key_head + 1) * group; ++head) {
      for (i64 first = 0; first < a.queries; first += kPanelWidth)
        fm_attention_gradients({a, batch, head, first}, skips, *(fm_attention_scratch*)scratch);
    }
  }
}
