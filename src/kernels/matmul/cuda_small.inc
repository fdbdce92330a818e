// Matmuls with a few rows. A block multiplies the input with a tile of each of `kCount` weights, and its
// warps share the depth. Each thread keeps `kLoads` loads of weights in flight.
#include "kernels/device/cuda_mma.inc"
#include "kernels/matmul/cuda_operands.inc"

// Each warp's part of each element of a tile.
template <int kWarps, int kCount, int kRows, int kTile>
struct fm_sums {
  float of[kWarps][kCount][kRows * kTile];

  // From the tensor cores' fragments.
  __device__ void store(i32 warp, i32 column, i32 quarter, const float (&totals)[kCount][4]) {
#pragma unroll
    for (int n = 0; n < kCount * 4; ++n) {
      const i32 row = column + n % 4 / 2 * 8;
      if (row < kRows) of[warp][n / 4][row * kTile + 2 * quarter + n % 2] = totals[n / 4][n % 4];
    }
  }

  // From the four threads that share each column.
  __device__ void store(i32 warp, i32 column, i32 quarter, const float (&totals)[kCount * kRows]) {
#pragma unroll
    for (int n = 0; n < kCount * kRows; ++n) {
      const float total = fm_sum_lanes<1, 4>(totals[n]);
      if (quarter == 0) of[warp][n / kRows][n % kRows * kTile + column] = total;
    }
  }

  __device__ float total(int matmul, int element) const {
    float sum = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) sum += of[warp][matmul][element];
    return sum;
  }
};

// A thread's vectors of weights, which lie `kSpan` apart along the depth.
template <class E, int kDepth, int kSpan, int kCount, int kLoads, bool kIsAligned>
struct fm_weight_stream {
  static constexpr int kSteps = (kDepth + kSpan - 1) / kSpan;
  static constexpr int kAhead = kSteps < kLoads / kCount ? kSteps : kLoads / kCount;
  const typename E::Stored* first[kCount];
  i64 stride[kCount];
  i32 offset;  // Of its first vector, along the depth.
  fm_words held[kAhead][kCount];

  __device__ bool has(int step) const { return kDepth % kSpan == 0 ? step < kSteps : offset + step * kSpan < kDepth; }
  __device__ auto address(int step, int matmul) const { return first[matmul] + (offset + step * kSpan) * stride[matmul]; }

  __device__ void fetch(int step, int slot) {
#pragma unroll
    for (int matmul = 0; matmul < kCount; ++matmul) {
      held[slot][matmul] = has(step) ? fm_stream_words<kIsAligned>(address(step, matmul)) : fm_words{};
    }
  }

  __device__ void start() {
#pragma unroll
    for (int slot = 0; slot < kAhead; ++slot) fetch(slot, slot);
  }

  // `read(k)` gives the input at that depth, and `add(input, weights)` uses it. Beyond the depth both are zero.
  template <class Read, class Add>
  __device__ void run(Read read, Add add) {
    using Input = decltype(read(0));
#pragma unroll 1
    for (int step = 0; step < kSteps; step += kAhead) {
      Input inputs[kAhead];
#pragma unroll
      for (int slot = 0; slot < kAhead; ++slot) inputs[slot] = has(step + slot) ? read(offset + (step + slot) * kSpan) : Input{};
#pragma unroll
      for (int slot = 0; slot < kAhead; ++slot) {
        add(inputs[slot], held[slot]);
        if constexpr (kSteps > kAhead) fetch(step + kAhead + slot, slot);
      }
    }
  }
};

// For weights that are contiguous along the depth. Four threads of each warp read each of the tile's eight columns.
template <class E, int kRows, int kDepth, int kTile, int kCount, int kThreads, int kLoads, bool kIsAligned>
struct fm_k_major_matmul {
  typedef typename E::Stored T;
  typedef fm_sums<kThreads / 32, kCount, kRows, kTile> Sums;
  static constexpr bool kUsesTensorCores = sizeof(T) == 2 && __CUDA_ARCH__ >= 800;
  const i32 warp = threadIdx.x / 32, column = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4;
  fm_weight_stream<E, kDepth, kThreads / 8 * E::kLanes, kCount, kUsesTensorCores || kRows == 1 ? kLoads : kCount * 2, kIsAligned> weights;

  __device__ fm_k_major_matmul(const fm_dense_operands<E>* operands, i32 first_column, i32 columns) {
    weights.offset = (warp * 4 + quarter) * E::kLanes;
#pragma unroll
    for (int matmul = 0; matmul < kCount; ++matmul) {
      weights.first[matmul] = operands[matmul].weight + min(first_column + column, columns - 1) * operands[matmul].stride;
      weights.stride[matmul] = 1;
    }
  }

  __device__ void prefetch(int most_bytes) const {
#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ >= 12
    if (!kIsAligned || warp != 0 || quarter != 0 || most_bytes == 0) return;
    int bytes = min(most_bytes / (kTile * kCount), (int)min((i64)kDepth * (i64)sizeof(T), (i64)most_bytes));
#pragma unroll
    for (int matmul = 0; matmul < kCount; ++matmul) {
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(weights.first[matmul]), "r"(bytes));
    }
#endif
  }

  __device__ void start() { weights.start(); }

  template <bool kIsInputAligned>
  __device__ void multiply(const T* input, i64 stride, Sums& sums) {
    auto read_row = [&](i32 row, i32 k) { return fm_load_words<kIsInputAligned>(input + row * stride + k); };
    if constexpr (kUsesTensorCores) {
      // The order along the depth does not matter, so a vector serves as it is for two fragments of either operand.
      // An operand has sixteen rows, of which a thread holds the one with its column's number, and the eighth after.
      constexpr int kHalves = kRows > 8 ? 2 : 1;
      float totals[kCount][4] = {};
      auto read = [&](i32 k) {
        fm_array<fm_words, kHalves> rows;
#pragma unroll
        for (int half = 0; half < kHalves; ++half) rows.at[half] = read_row(min(column + 8 * half, kRows - 1), k);
        return rows;
      };
      weights.run(read, [&](const auto& rows, const fm_words* vectors) {
#pragma unroll
        for (int matmul = 0; matmul < kCount; ++matmul) {
#pragma unroll
          for (int word = 0; word < 4; word += 2) {
            fm_mma(E{}, totals[matmul], rows.at[0].at + word, rows.at[kHalves - 1].at + word, vectors[matmul].at + word);
          }
        }
      });
      sums.store(warp, column, quarter, totals);
    } else {
      float totals[kCount * kRows] = {};
      auto read = [&](i32 k) {
        fm_array<fm_words, kRows> rows;
#pragma unroll
        for (int row = 0; row < kRows; ++row) rows.at[row] = read_row(row, k);
        return rows;
      };
      weights.run(read, [&](const auto& rows, const fm_words* vectors) {
#pragma unroll
        for (int n = 0; n < kCount * kRows; ++n) {
#pragma unroll
          for (int l = 0; l < E::kLanes; ++l) {
            totals[n] = fmaf(E::lane(rows.at[n % kRows], l), E::lane(vectors[n / kRows], l), totals[n]);
          }
        }
      });
      sums.store(warp, column, quarter, totals);
    }
  }
};

// For weights that are contiguous along the columns. A few threads side by side read the tile at one depth.
template <class E, int kRows, int kDepth, int kTile, int kCount, int kThreads, int kLoads, bool kIsAligned>
struct fm_n_major_matmul {
  typedef typename E::Stored T;
  typedef fm_sums<kThreads / 32, kCount, kRows, kTile> Sums;
  static constexpr int kAcross = kTile / E::kLanes;
  const i32 column = threadIdx.x % kAcross * E::kLanes;
  fm_weight_stream<E, kDepth, kThreads / kAcross, kCount, kLoads, kIsAligned> weights;

  __device__ fm_n_major_matmul(const fm_dense_operands<E>* operands, i32 first_column, i32 columns) {
    weights.offset = threadIdx.x / kAcross;
#pragma unroll
    for (int matmul = 0; matmul < kCount; ++matmul) {
      weights.first[matmul] = operands[matmul].weight + min(first_column + column, columns - E::kLanes);
      weights.stride[matmul] = operands[matmul].stride;
    }
  }

  __device__ void prefetch(int most_bytes) const {
#pragma unroll 1
    for (int step = 0; step < most_bytes / (16 * kThreads * kCount) && weights.has(step); ++step) {
#pragma unroll
      for (int matmul = 0; matmul < kCount; ++matmul) fm_prefetch(weights.address(step, matmul));
    }
  }

  __device__ void start() { weights.start(); }

  template <bool kIsInputAligned>
  __device__ void multiply(const T* input, i64 stride, Sums& sums) {
    float totals[kCount * kRows][E::kLanes] = {};
    auto read = [&](i32 k) {
      fm_array<T, kRows> rows;
#pragma unroll
      for (int row = 0; row < kRows; ++row) rows.at[row] = input[row * stride + k];
      return rows;
    };
    weights.run(read, [&](const auto& rows, const fm_words* vectors) {
#pragma unroll
      for (int n = 0; n < kCount * kRows; ++n) {
#pragma unroll
        for (int l = 0; l < E::kLanes; ++l) {
          totals[n][l] = fmaf(E::widen(rows.at[n % kRows]), E::lane(vectors[n / kRows], l), totals[n][l]);
        }
      }
    });
#pragma unroll
    for (int n = 0; n < kCount * kRows; ++n) {
#pragma unroll
      for (int l = 0; l < E::kLanes; ++l) {
        float total = fm_sum_lanes<kAcross, 32>(totals[n][l]);
        if (threadIdx.x % 32 < kAcross) sums.of[threadIdx.x / 32][n / kRows][n % kRows * kTile + column + l] = total;
      }
    }
  }
};
