// Attention for sixteen queries of one head, on tensor cores. The warps take turns with the keys, load their operands
// straight into registers, and merge their softmaxes at the end.
//
// A thread has the rows `line` and `line + 8` of each result, and the columns `2 * quarter` and the next. Features may
// be in any order, so each is put where a 16-byte load leaves it.
#include "kernels/attention/cuda_bias.inc"
#include "kernels/device/cuda_mma.inc"
#include "kernels/device/cuda_softmax.inc"

template <class E, class M, int kQueries, int kKeys, int kFeatures, int kWarps, bool kIsCausal, bool kIsAligned>
struct fm_tiled_attention {
  typedef typename E::Stored T;
  typedef fm_strided<const T> Input;
  typedef fm_softmax<fm_fast_exp> Softmax;
  static constexpr int kRows = 16, kRound = 32, kTiles = kRound / 8;

  // In every kernel of PyTorch's, a NaN in a later value reaches the earlier queries within a block of this size.
  static constexpr int kLibraryBlock = 64;
  static constexpr int kDepths = (kFeatures + 31) / 32, kWidths = (kFeatures + 63) / 64;

  struct Partial { float top[kRows], weight[kRows], features[kRows][kWidths * 64 + 1]; };

  template <int kLength>
  FM_INLINE fm_words load(Input from, int row, int feature) {
    bool is_there = row < kLength && feature < kFeatures;
    return is_there ? fm_load_words<kIsAligned>(from.first + row * from.stride + feature) : fm_words{};
  }

  FM_INLINE u32 pair(const float* two) { return E::narrow(two[0]) | (u32)E::narrow(two[1]) << 16; }

  FM_INLINE void merge(const Partial (&parts)[kWarps], fm_strided<T> out, int first_row) {
    for (int n = threadIdx.x; n < kRows * kFeatures; n += kWarps * 32) {
      const int row = n / kFeatures, feature = n % kFeatures;
      const fm_weighted_sum whole = Softmax::merge<kWarps>([&](int warp) {
        return fm_weighted_sum{parts[warp].top[row], parts[warp].weight[row], parts[warp].features[row][feature]};
      });
      if (first_row + row < kQueries) out.first[(first_row + row) * out.stride + feature] = E::narrow(__fdividef(whole.sum, whole.divisor()));
    }
  }

  FM_INLINE void run(Input queries, Input keys, Input values, fm_bias<M> mask, fm_strided<T> out, i64 mask_step, int first_row, float scale) {
    const int warp = threadIdx.x / 32, line = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4;
    fm_await_inputs();
    fm_words query[kDepths][2];
#pragma unroll
    for (int n = 0; n < kDepths * 2; ++n) query[n / 2][n % 2] = load<kQueries>(queries, first_row + line + n % 2 * 8, n / 2 * 32 + quarter * 8);

    Softmax softmax[2];
    float sums[kWidths * 8][4] = {};
    const int end = kIsCausal ? min(kKeys, (first_row / kLibraryBlock + 1) * kLibraryBlock) : kKeys;
#pragma unroll 1
    for (int round = warp * kRound; round < end; round += kWarps * kRound) {
      fm_words key[kTiles][kDepths], value[kTiles][2][kWidths];
      float scores[kTiles][4] = {}, masks[kTiles][4];
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        const int first_key = round + tile * 8;
#pragma unroll
        for (int depth = 0; depth < kDepths; ++depth) key[tile][depth] = load<kKeys>(keys, first_key + line, depth * 32 + quarter * 8);
#pragma unroll
        for (int n = 0; n < 2 * kWidths; ++n) value[tile][n % 2][n / 2] = load<kKeys>(values, first_key + 2 * quarter + n % 2, n / 2 * 64 + line * 8);
#pragma unroll
        for (int n = 0; n < 4; ++n) {
          const int row = min(first_row + line + n / 2 * 8, kQueries - 1), column = first_key + 2 * quarter + n % 2;
          const bool is_open = column < kKeys && (!kIsCausal || column <= row);
          masks[tile][n] = !is_open ? fm_hidden_score() : mask.widen(mask.load(row * mask.items.stride + column * mask_step));
        }
      }

      float highest[2] = {softmax[0].top, softmax[1].top};
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
#pragma unroll
        for (int n = 0; n < kDepths * 2; ++n) {
          const int depth = n / 2, word = n % 2 * 2;
          fm_mma(E{}, scores[tile], query[depth][0].at + word, query[depth][1].at + word, key[tile][depth].at + word);
        }
#pragma unroll
        for (int n = 0; n < 4; ++n) {
          scores[tile][n] = kIsCausal && masks[tile][n] == fm_hidden_score() ? fm_hidden_score() : fmaf(scores[tile][n], scale, masks[tile][n]);
          highest[n / 2] = fmaxf(highest[n / 2], scores[tile][n]);
        }
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float share = softmax[half].raise(fm_across_lanes<1, 4>(highest[half], [](float x, float y) { return fmaxf(x, y); }));
#pragma unroll
        for (int n = 0; n < kWidths * 16; ++n) sums[n / 2][2 * half + n % 2] *= share;
#pragma unroll
        for (int n = 0; n < kTiles * 2; ++n) {
          float& score = scores[n / 2][2 * half + n % 2];
          score = softmax[half].weigh(score);
        }
      }

#pragma unroll
      for (int tile = 0; tile < kTiles; tile += 2) {
        const u32 low[2] = {pair(scores[tile]), pair(scores[tile + 1])}, high[2] = {pair(scores[tile] + 2), pair(scores[tile + 1] + 2)};
#pragma unroll
        for (int n = 0; n < kWidths * 8; ++n) {
          // Element `n % 8` of two neighbouring keys' vectors.
          auto across = [&](const auto& two) { return __byte_perm(two[0][n / 8].at[n % 8 / 2], two[1][n / 8].at[n % 8 / 2], n % 2 == 0 ? 0x5410 : 0x7632); };
          const u32 operand[2] = {across(value[tile]), across(value[tile + 1])};
          fm_mma(E{}, sums[n], low, high, operand);
        }
      }
    }

    __shared__ Partial parts[kWarps];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = line + 8 * half;
      const float weight = fm_sum_lanes<1, 4>(softmax[half].weight);
      if (quarter == 0) parts[warp].top[row] = softmax[half].top, parts[warp].weight[row] = weight;
#pragma unroll
      for (int n = 0; n < kWidths * 16; ++n) {
        parts[warp].features[row][n / 16 * 64 + (2 * quarter + n % 2) * 8 + n / 2 % 8] = sums[n / 2][2 * half + n % 2];
      }
    }
    __syncthreads();
    merge(parts, out, first_row);
  }
};
