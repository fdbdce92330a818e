// Matmuls of a few rows with a packed weight.
#include "kernels/device/cuda_decoder.inc"
#include "kernels/matmul/cuda_small.inc"

// As fm_k_major_matmul, where a thread loads a chunk of codes for several vectors of weights. It reads two lines at a
// time: a column of both matmuls, or two of one. A wide tile has several such parts, which the block takes in turn,
// loading ahead from one to the next.
template <class E, class P, int kRows, int kTile, int kCount, int kThreads, int kLoads, bool kIsAligned>
struct fm_packed_matmul {
  typedef typename E::Stored T;
  typedef fm_sums<kThreads / 32, kCount, kRows, kTile> Sums;
  static constexpr bool kUsesTensorCores = sizeof(T) == 2 && __CUDA_ARCH__ >= 800;
  static constexpr int kChunk = P::kBits == 4 ? 32 : 16, kScales = kChunk > P::kBlock ? kChunk / P::kBlock : 1;
  static constexpr int kSpan = kThreads / 8 * kChunk, kSteps = (P::kDepth + kSpan - 1) / kSpan, kPart = 16 / kCount;
  static constexpr int kWanted = kUsesTensorCores || kRows == 1 ? kLoads / 2 : 2;
  static constexpr int kTurns = kTile / kPart * kSteps, kAhead = kTurns < kWanted ? kTurns : kWanted;

  const i32 warp = threadIdx.x / 32, column = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4;
  const i32 offset = (warp * 4 + quarter) * kChunk;
  const fm_decoder<E, P> decoder;
  const fm_packed_operands<E, P>* const operands;
  const i32 first_column, columns;
  float factors[kCount];
  fm_words held[kAhead][2];
  u32 held_scales[kAhead][2][kScales];

  __device__ fm_packed_matmul(const fm_packed_operands<E, P>* operands, i32 first_column, i32 columns)
      : operands(operands), first_column(first_column + column), columns(columns) {}

  FM_INLINE i32 place_in_tile(u32 turn, int line) { return turn / kSteps * kPart + line / kCount * 8; }
  __device__ u32 column_of(u32 turn, int line) const { return min(first_column + place_in_tile(turn, line), columns - 1); }
  __device__ i32 depth_of(u32 turn) const { return offset + turn % kSteps * kSpan; }
  __device__ bool exists(u32 turn) const { return turn < kTurns && (P::kDepth % kSpan == 0 || depth_of(turn) < P::kDepth); }

  __device__ const u8* codes_of(u32 turn, int line) const {
    return operands[line % kCount].codes + (u64)column_of(turn, line) * P::kRowBytes + (u32)depth_of(turn) / 8 * P::kBits;
  }
  __device__ const typename P::Scale* scales_of(u32 turn, int line) const {
    return operands[line % kCount].scales + (u64)column_of(turn, line) * P::kRowScales + P::block_of(depth_of(turn));
  }

  __device__ void prefetch(int most_bytes) const {
#pragma unroll
    for (int turn = 0; turn < kTurns && turn * 16 * kSpan / 8 * P::kBits < most_bytes; ++turn) {
#pragma unroll
      for (int line = 0; line < 2 && exists(turn) && quarter == 0; ++line) {
        fm_prefetch(codes_of(turn, line));
        if (warp % 2 == 0) fm_prefetch(scales_of(turn, line));
      }
    }
  }

  __device__ void fetch(u32 turn, int slot) {
#pragma unroll
    for (int line = 0; line < 2 && exists(turn); ++line) {
      held[slot][line] = fm_load_codes<kChunk / 8 * P::kBits, kIsAligned>(codes_of(turn, line));
#pragma unroll
      for (int n = 0; n < kScales; ++n) held_scales[slot][line][n] = scales_of(turn, line)[n];
    }
  }

  __device__ void start() {
#pragma unroll
    for (int slot = 0; slot < kAhead; ++slot) {
#pragma unroll
      for (int n = 0; n < 2 * kScales; ++n) held[slot][n % 2] = {}, held_scales[slot][n % 2][n / 2] = 0;
      fetch(slot, slot);
    }
#pragma unroll
    for (int matmul = 0; matmul < kCount; ++matmul) factors[matmul] = fm_factor(operands[matmul].factor);
  }

  // `add(k, weights)` gets a vector of each line. Beyond the depth they are finite, and mean nothing. After the last
  // one of a part, `finish(store)` calls `store(line, row, total)`.
  template <class Add, class Finish>
  __device__ void run(Sums& sums, Add add, Finish finish) {
#pragma unroll 1
    for (u32 first_turn = 0; first_turn < kTurns; first_turn += kAhead) {
#pragma unroll
      for (int slot = 0; slot < kAhead; ++slot) {
        const u32 turn = first_turn + slot;
        if (kTurns % kAhead != 0 && turn >= kTurns) break;
#pragma unroll
        for (int first = 0; first < kChunk; first += E::kLanes) {
          fm_words weights[2];
#pragma unroll
          for (int line = 0; line < 2; ++line) {
            const u32 scale = held_scales[slot][line][first * kScales / kChunk];
            weights[line] = decoder.template vector<kUsesTensorCores>(held[slot][line], first, scale, factors[line % kCount]);
          }
          add(depth_of(turn) + first, weights);
        }
        if constexpr (kTurns > kAhead) fetch(turn + kAhead, slot);
        if (turn % kSteps != kSteps - 1) continue;
        finish([&](int line, i32 row, float total) { sums.of[warp][line % kCount][row * kTile + place_in_tile(turn, line) + column] = total; });
      }
    }
  }

  template <bool kIsInputAligned>
  __device__ void multiply(const T* input, i64 stride, Sums& sums) {
    // Rows beyond the last repeat it, and their sums are dropped.
    auto read_row = [&](i32 row, i32 k) {
      return P::kDepth % kSpan == 0 || k < P::kDepth ? fm_load_words<kIsInputAligned>(input + min(row, kRows - 1) * stride + k) : fm_words{};
    };
    if constexpr (kUsesTensorCores) {
      // The weights are the larger operand, and eight rows of the input the smaller.
      constexpr int kHalves = kRows > 8 ? 2 : 1;
      float totals[kHalves][4] = {};
      auto add = [&](i32 k, const fm_words* weights) {
#pragma unroll
        for (int half = 0; half < kHalves; ++half) {
          const fm_words x = decoder.in_cheapest_order(read_row(column + 8 * half, k));
#pragma unroll
          for (int word = 0; word < 4; word += 2) fm_mma(E{}, totals[half], weights[0].at + word, weights[1].at + word, x.at + word);
        }
      };
      run(sums, add, [&](auto store) {
#pragma unroll
        for (int n = 0; n < kHalves * 4; ++n) {
          if (const i32 row = n / 4 * 8 + quarter * 2 + n % 2; row < kRows) store(n % 4 / 2, row, totals[n / 4][n % 4]);
          totals[n / 4][n % 4] = 0;
        }
      });
    } else {
      float totals[2 * kRows] = {};
      auto add = [&](i32 k, const fm_words* weights) {
#pragma unroll
        for (int n = 0; n < 2 * kRows; ++n) {
          const fm_words x = read_row(n / 2, k);
#pragma unroll
          for (int l = 0; l < E::kLanes; ++l) totals[n] = fmaf(E::lane(x, l), E::lane(weights[n % 2], l), totals[n]);
        }
      };
      run(sums, add, [&](auto store) {
#pragma unroll
        for (int n = 0; n < 2 * kRows; ++n) {
          if (const float total = fm_sum_lanes<1, 4>(totals[n]); quarter == 0) store(n % 2, n / 2, total);
          totals[n] = 0;
        }
      });
    }
  }
};
