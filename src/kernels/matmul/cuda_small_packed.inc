// Matmuls of a few rows with a packed weight.
#include "kernels/device/cuda_decoder.inc"
#include "kernels/matmul/cuda_small.inc"

// As fm_k_major_matmul, where a thread loads a chunk of codes for several vectors of weights.
template <class E, class P, int kRows, int kTile, int kCount, int kThreads, int kLoads, bool kIsAligned>
struct fm_packed_matmul {
  typedef typename E::Stored T;
  typedef fm_sums<kThreads / 32, kCount, kRows, kTile> Sums;
  static constexpr bool kUsesTensorCores = sizeof(T) == 2 && __CUDA_ARCH__ >= 800;
  static constexpr int kChunk = P::kBits == 4 ? 32 : 16, kScales = kChunk > P::kBlock ? kChunk / P::kBlock : 1;
  static constexpr int kSpan = kThreads / 8 * kChunk, kSteps = (P::kDepth + kSpan - 1) / kSpan;
  static constexpr int kWanted = kUsesTensorCores || kRows == 1 ? kLoads / kCount : 2;
  static constexpr int kAhead = kSteps < kWanted ? kSteps : kWanted;

  const i32 warp = threadIdx.x / 32, column = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4;
  const i32 offset = (warp * 4 + quarter) * kChunk;
  const fm_decoder<E, P> decoder;
  const u8* codes[kCount];
  const typename P::Scale* scales[kCount];
  const i32* factor_bits[kCount];
  float factors[kCount];
  fm_words held[kAhead][kCount];
  u32 held_scales[kAhead][kCount][kScales];

  __device__ fm_packed_matmul(const fm_packed_operands<E, P>* operands, i32 first_column, i32 columns) {
    const i64 own = min(first_column + column, columns - 1);
#pragma unroll
    for (int matmul = 0; matmul < kCount; ++matmul) {
      codes[matmul] = operands[matmul].codes + own * P::kRowBytes;
      scales[matmul] = operands[matmul].scales + own * P::kRowScales;
      factor_bits[matmul] = operands[matmul].factor;
    }
  }

  __device__ void prefetch(int most_bytes) const {
#pragma unroll
    for (int matmul = 0; matmul < kCount; ++matmul) {
      const int at = (warp * 4 + quarter) * 32;
      if (at < most_bytes / (kTile * kCount) && at < P::kRowBytes) fm_prefetch(codes[matmul] + at);
      if (at == 0) fm_prefetch(scales[matmul]);
    }
  }

  __device__ static bool has(i32 k, int step) { return P::kDepth % kSpan == 0 ? step < kSteps : k < P::kDepth; }

  __device__ void fetch(int step, int slot) {
    const i32 k = offset + step * kSpan;
#pragma unroll
    for (int matmul = 0; matmul < kCount; ++matmul) {
      const u8* const address = codes[matmul] + (u32)k / 8 * P::kBits;
      held[slot][matmul] = has(k, step) ? fm_load_codes<kChunk / 8 * P::kBits, kIsAligned>(address) : fm_words{};
#pragma unroll
      for (int n = 0; n < kScales; ++n) held_scales[slot][matmul][n] = has(k, step) ? scales[matmul][P::block_of(k) + n] : 0;
    }
  }

  __device__ void start() {
#pragma unroll
    for (int slot = 0; slot < kAhead; ++slot) fetch(slot, slot);
#pragma unroll
    for (int matmul = 0; matmul < kCount; ++matmul) factors[matmul] = fm_factor(factor_bits[matmul]);
  }

  // `add(k, is_inside, weights)` gets a vector of each weight. Beyond the depth they are finite, and mean nothing.
  template <class Add>
  __device__ void run(Add add) {
#pragma unroll 1
    for (int step = 0; step < kSteps; step += kAhead) {
#pragma unroll
      for (int slot = 0; slot < kAhead; ++slot) {
        if (kSteps % kAhead != 0 && step + slot >= kSteps) break;
#pragma unroll
        for (int first = 0; first < kChunk; first += E::kLanes) {
          fm_words weights[kCount];
#pragma unroll
          for (int matmul = 0; matmul < kCount; ++matmul) {
            const u32 scale = held_scales[slot][matmul][first * kScales / kChunk];
            weights[matmul] = decoder.vector(held[slot][matmul], first, scale, factors[matmul]);
          }
          const i32 k = offset + (step + slot) * kSpan + first;
          add(k, P::kDepth % kSpan == 0 || k < P::kDepth, weights);
        }
        if constexpr (kSteps > kAhead) fetch(step + kAhead + slot, slot);
      }
    }
  }

  template <bool kIsInputAligned>
  __device__ void multiply(const T* input, i64 stride, Sums& sums) {
    auto read_row = [&](i32 row, i32 k, bool is_inside) {
      return is_inside && row < kRows ? fm_load_words<kIsInputAligned>(input + row * stride + k) : fm_words{};
    };
    if constexpr (kUsesTensorCores) {
      float totals[kCount][4] = {};
      run([&](i32 k, bool is_inside, const fm_words* weights) {
        const fm_words low = read_row(column, k, is_inside), high = read_row(column + 8, k, kRows > 8 && is_inside);
#pragma unroll
        for (int matmul = 0; matmul < kCount; ++matmul) {
#pragma unroll
          for (int word = 0; word < 4; word += 2) fm_mma(E{}, totals[matmul], low.at + word, high.at + word, weights[matmul].at + word);
        }
      });
      sums.store(warp, column, quarter, totals);
    } else {
      float totals[kCount * kRows] = {};
      run([&](i32 k, bool is_inside, const fm_words* weights) {
#pragma unroll
        for (int n = 0; n < kCount * kRows; ++n) {
          const fm_words x = read_row(n % kRows, k, is_inside);
#pragma unroll
          for (int l = 0; l < E::kLanes; ++l) totals[n] = fmaf(E::lane(x, l), E::lane(weights[n / kRows], l), totals[n]);
        }
      });
      sums.store(warp, column, quarter, totals);
    }
  }
};
