// Matmuls of a few rows with a packed weight.
#include "kernels/device/cuda_decoder.inc"
#include "kernels/matmul/cuda_small.inc"

// As fm_k_major_matmul, where a thread loads a chunk of codes for several vectors of weights. Eight columns have too few
// bytes to keep the memory busy, so a block takes several such parts in turn, and loads ahead from one to the next.
template <class E, class P, int kRows, int kTile, int kCount, int kThreads, int kLoads, bool kIsAligned>
struct fm_packed_matmul {
  typedef typename E::Stored T;
  typedef fm_sums<kThreads / 32, kCount, kRows, kTile> Sums;
  static constexpr bool kUsesTensorCores = sizeof(T) == 2 && __CUDA_ARCH__ >= 800;
  static constexpr int kChunk = P::kBits == 4 ? 32 : 16, kScales = kChunk > P::kBlock ? kChunk / P::kBlock : 1;
  static constexpr int kSpan = kThreads / 8 * kChunk, kSteps = (P::kDepth + kSpan - 1) / kSpan;
  static constexpr int kWanted = kUsesTensorCores || kRows == 1 ? kLoads / kCount : 2;
  static constexpr int kTurns = kTile / 8 * kSteps, kAhead = kTurns < kWanted ? kTurns : kWanted;

  const i32 warp = threadIdx.x / 32, column = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4;
  const i32 offset = (warp * 4 + quarter) * kChunk;
  const fm_decoder<E, P> decoder;
  const fm_packed_operands<E, P>* const operands;
  const i32 first_column, columns;
  float factors[kCount];
  fm_words held[kAhead][kCount];
  u32 held_scales[kAhead][kCount][kScales];

  __device__ fm_packed_matmul(const fm_packed_operands<E, P>* operands, i32 first_column, i32 columns)
      : operands(operands), first_column(first_column + column), columns(columns) {}

  __device__ i64 column_of(u32 turn) const { return min(first_column + (i32)(turn / kSteps) * 8, columns - 1); }
  __device__ i32 depth_of(u32 turn) const { return offset + turn % kSteps * kSpan; }
  FM_INLINE bool is_inside(i32 k) { return P::kDepth % kSpan == 0 || k < P::kDepth; }

  __device__ void prefetch(int most_bytes) const {
#pragma unroll
    for (int turn = 0; turn < kTurns && turn * kCount * kThreads * kChunk / 8 * P::kBits < most_bytes; ++turn) {
#pragma unroll
      for (int matmul = 0; matmul < kCount; ++matmul) {
        const i32 k = depth_of(turn);
        if (is_inside(k) && quarter % 2 == 0) fm_prefetch(operands[matmul].codes + column_of(turn) * P::kRowBytes + (u32)k / 8 * P::kBits);
        if (is_inside(k) && warp + quarter == 0) fm_prefetch(operands[matmul].scales + column_of(turn) * P::kRowScales + P::block_of(k));
      }
    }
  }

  __device__ void fetch(u32 turn, int slot) {
    const i32 k = depth_of(turn);
    const bool exists = turn < kTurns && is_inside(k);
#pragma unroll
    for (int matmul = 0; matmul < kCount; ++matmul) {
      const u8* const codes = operands[matmul].codes + column_of(turn) * P::kRowBytes + (u32)k / 8 * P::kBits;
      const typename P::Scale* const scales = operands[matmul].scales + column_of(turn) * P::kRowScales + P::block_of(k);
      held[slot][matmul] = exists ? fm_load_codes<kChunk / 8 * P::kBits, kIsAligned>(codes) : fm_words{};
#pragma unroll
      for (int n = 0; n < kScales; ++n) held_scales[slot][matmul][n] = exists ? scales[n] : 0;
    }
  }

  __device__ void start() {
#pragma unroll
    for (int slot = 0; slot < kAhead; ++slot) fetch(slot, slot);
#pragma unroll
    for (int matmul = 0; matmul < kCount; ++matmul) factors[matmul] = fm_factor(operands[matmul].factor);
  }

  // `add(totals, k, is_inside, weights)` gets a vector of each weight. Beyond the depth they are finite, and mean nothing.
  template <class Totals, class Add>
  __device__ void run(Sums& sums, Add add) {
    Totals totals = {};
#pragma unroll 1
    for (u32 first_turn = 0; first_turn < kTurns; first_turn += kAhead) {
#pragma unroll
      for (int slot = 0; slot < kAhead; ++slot) {
        const u32 turn = first_turn + slot;
        if (kTurns % kAhead != 0 && turn >= kTurns) break;
#pragma unroll
        for (int first = 0; first < kChunk; first += E::kLanes) {
          fm_words weights[kCount];
#pragma unroll
          for (int matmul = 0; matmul < kCount; ++matmul) {
            const u32 scale = held_scales[slot][matmul][first * kScales / kChunk];
            weights[matmul] = decoder.vector(held[slot][matmul], first, scale, factors[matmul]);
          }
          const i32 k = depth_of(turn) + first;
          add(totals.at, k, is_inside(k), weights);
        }
        if constexpr (kTurns > kAhead) fetch(turn + kAhead, slot);
        if (turn % kSteps != kSteps - 1) continue;
        sums.store(warp, column, quarter, totals.at, turn / kSteps * 8);
        totals = {};
      }
    }
  }

  template <bool kIsInputAligned>
  __device__ void multiply(const T* input, i64 stride, Sums& sums) {
    // Rows beyond the last repeat it, and their sums are dropped.
    auto read_row = [&](i32 row, i32 k, bool is_inside) {
      return is_inside ? fm_load_words<kIsInputAligned>(input + min(row, kRows - 1) * stride + k) : fm_words{};
    };
    if constexpr (kUsesTensorCores) {
      run<fm_array<float[4], kCount>>(sums, [&](auto& totals, i32 k, bool is_inside, const fm_words* weights) {
        const fm_words low = read_row(column, k, is_inside), high = kRows > 8 ? read_row(column + 8, k, is_inside) : low;
#pragma unroll
        for (int matmul = 0; matmul < kCount; ++matmul) {
#pragma unroll
          for (int word = 0; word < 4; word += 2) fm_mma(E{}, totals[matmul], low.at + word, high.at + word, weights[matmul].at + word);
        }
      });
    } else {
      run<fm_array<float, kCount * kRows>>(sums, [&](auto& totals, i32 k, bool is_inside, const fm_words* weights) {
#pragma unroll
        for (int n = 0; n < kCount * kRows; ++n) {
          const fm_words x = read_row(n % kRows, k, is_inside);
#pragma unroll
          for (int l = 0; l < E::kLanes; ++l) totals[n] = fmaf(E::lane(x, l), E::lane(weights[n / kRows], l), totals[n]);
        }
      });
    }
  }
};
