// Attention for up to eight queries that share their keys, on tensor cores: `kHeads` heads at each of `kPositions`.
// A warp takes `kGroups` times 16 keys at once, straight from memory into fragments, and keeps its own softmax.
#include "kernels/attention/cuda_decode_parts.inc"
#include "kernels/device/cuda_cheap_math.inc"
#include "kernels/device/cuda_mma.inc"

// Where the rows of the block's queries are in some tensor.
template <class T>
struct fm_query_rows {
  fm_strided<T> heads;
  i64 position_stride;
};

template <class E, class M, int kFeatures, int kHeads, int kPositions, int kSplits, int kThreads, int kGroups, bool kHasPadding, bool kIsAligned>
struct fm_decode_mma {
  typedef fm_decode_parts<E, M, kFeatures, kHeads * kPositions, kSplits, kThreads> Parts;
  typedef typename Parts::Mask Mask;
  typedef fm_strided<const u16> Input;
  static constexpr int kRows = kHeads * kPositions, kWarps = kThreads / 32, kKeysOfWarp = 16 * kGroups, kRound = kWarps * kKeysOfWarp;
  static constexpr int kKeyVectors = (kFeatures + 31) / 32, kValueVectors = (kFeatures + 63) / 64;

  template <class T>
  FM_INLINE T* row_of(fm_query_rows<T> rows, int row) { return rows.heads.first + row % kHeads * rows.heads.stride + row / kHeads * rows.position_stride; }

  FM_INLINE fm_words load(const u16* row, int vector, bool is_wanted) {
    return is_wanted && (kFeatures % 64 == 0 || vector * 8 < kFeatures) ? fm_load_words<kIsAligned>(row + vector * 8) : fm_words{};
  }

  template <class Rows>
  FM_INLINE void run(fm_query_rows<const u16> queries, Input keys, Input values, Rows rows, Mask mask, i64 mask_stride,
                     fm_query_rows<u16> out, i64 length, float scale, bool prefetches) {
    // A thread has the scores of query `group`. The order of the features does not matter, if both operands agree on it.
    const int warp = threadIdx.x / 32, group = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4, row = min(group, kRows - 1);
    const i64 start = blockIdx.x % kSplits * kRound;
    for (int n = threadIdx.x; prefetches && start == 0 && n < min(length, (i64)kRound) * (kFeatures / 16); n += kThreads) {
      fm_prefetch(keys.first + n / (kFeatures / 16) * keys.stride + n % (kFeatures / 16) * 16);
      fm_prefetch(values.first + n / (kFeatures / 16) * values.stride + n % (kFeatures / 16) * 16);
    }
    fm_await_inputs();

    fm_words query[kKeyVectors];
#pragma unroll
    for (int n = 0; n < kKeyVectors; ++n) query[n] = load(row_of(queries, row), n * 4 + quarter, true);
    auto mask_of = [&](int position) { return Mask{{mask.items.first + position * mask_stride, mask.items.stride}, mask.fill}; };
    if (kHasPadding && length > kRound) {
      i64 longest = 0;
#pragma unroll 1
      for (int position = 0; position < kPositions; ++position) {
        if (position > 0) __syncthreads();
        longest = max(longest, Parts::filled_length(mask_of(position), length));
      }
      length = longest;
    }
    const bool is_alone = kSplits == 1 || length <= kRound;
    if (is_alone && start > 0) return;
    mask = mask_of(row / kHeads);

    typename Parts::Softmax softmax;
    float sums[kValueVectors][4][4] = {};  // Transposed: two features of queries 2 * `quarter` and the next.
#pragma unroll 1
    for (i64 first = start + warp * kKeysOfWarp; first < length; first += kSplits * kRound) {
      fm_words key[kGroups][2][kKeyVectors], value[kGroups][4][kValueVectors];
      typename Mask::Item masks[kGroups][4];
      auto scored = [&](int sixteen, int n) { return first + sixteen * 16 + n / 2 * 8 + quarter * 2 + n % 2; };
#pragma unroll
      for (int n = 0; n < kGroups * 2; ++n) {
        const i64 position = first + n * 8 + group;
        const u16* own = keys.first + rows.distance(min(position, length - 1)) * rows.of_keys + position * keys.stride;
#pragma unroll
        for (int vector = 0; vector < kKeyVectors; ++vector) key[n / 2][n % 2][vector] = load(own, vector * 4 + quarter, position < length);
      }
#pragma unroll
      for (int n = 0; n < kGroups * 4; ++n) {
        const i64 position = scored(n / 4, n % 4);
        const u16* own = values.first + rows.distance(min(position, length - 1)) * rows.of_values + position * values.stride;
        masks[n / 4][n % 4] = mask.load(min(position, length - 1) * mask.items.stride);
#pragma unroll
        for (int vector = 0; vector < kValueVectors; ++vector) value[n / 4][n % 4][vector] = load(own, vector * 8 + group, position < length);
      }

      float scores[kGroups * 4], top = softmax.top;
#pragma unroll
      for (int n = 0; n < kGroups * 2; ++n) {
        float products[4] = {};
#pragma unroll
        for (int word = 0; word < kKeyVectors * 4; word += 2)
          fm_mma(E{}, products, query[word / 4].at + word % 4, query[word / 4].at + word % 4, key[n / 2][n % 2][word / 4].at + word % 4);
#pragma unroll
        for (int own = 2 * n; own < 2 * n + 2; ++own) {
          const float bias = scored(own / 4, own % 4) < length ? mask.widen(masks[own / 4][own % 4]) : fm_hidden_score();
          top = fmaxf(top, scores[own] = fmaf(products[own % 2], scale, bias));
        }
      }
      const float share = softmax.raise(fm_across_lanes<1, 4>(top, [](float x, float y) { return fmaxf(x, y); }));
      const float shares[2] = {__shfl_sync(0xFFFFFFFF, share, quarter * 8), __shfl_sync(0xFFFFFFFF, share, quarter * 8 + 4)};
#pragma unroll
      for (int n = 0; n < kValueVectors * 16; ++n) sums[n / 16][n / 4 % 4][n % 4] *= shares[n % 2];
#pragma unroll
      for (int sixteen = 0; sixteen < kGroups; ++sixteen) {
        u32 weights[2];
#pragma unroll
        for (int n = 0; n < 2; ++n) {
          const float even = softmax.weigh(scores[sixteen * 4 + 2 * n]);
          weights[n] = fm_pair(E{}, even, softmax.weigh(scores[sixteen * 4 + 2 * n + 1]));
        }
#pragma unroll
        for (int word = 0; word < kValueVectors * 4; ++word) {
          auto pair = [&](int n, u32 halves) { return __byte_perm(value[sixteen][n][word / 4].at[word % 4], value[sixteen][n + 1][word / 4].at[word % 4], halves); };
          const u32 even[2] = {pair(0, 0x5410), pair(2, 0x5410)}, odd[2] = {pair(0, 0x7632), pair(2, 0x7632)};
          fm_mma(E{}, sums[word / 4][word % 4], even, odd, weights);
        }
      }
    }

    __shared__ typename Parts::Partial of_warps[kWarps][kRows];
    const float weight = fm_sum_lanes<1, 4>(softmax.weight);
    if (quarter == 0 && group < kRows) of_warps[warp][group].top = softmax.top, of_warps[warp][group].weight = weight;
#pragma unroll
    for (int n = 0; n < kValueVectors * 16; ++n) {
      const int own = quarter * 2 + n % 2, feature = n / 16 * 64 + group * 8 + n % 16 / 2;
      if (own < kRows && feature < kFeatures) of_warps[warp][own].features[feature] = sums[n / 16][n / 4 % 4][n % 4];
    }
    __syncthreads();
    Parts::finish(of_warps, [&](int own) { return row_of(out, own); }, is_alone);
  }
};
