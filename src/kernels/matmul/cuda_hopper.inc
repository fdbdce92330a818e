// A persistent matmul for Hopper: A [M, K] times B [N, K] transposed, plus a bias, and then an epilogue.
//
// A block has three warpgroups. The producer fills a ring of stages, each 64 deep, and runs ahead from tile to tile.
// The two consumers multiply. In ping-pong they take alternate tiles, so that the epilogue of one runs beside the
// products of the other. Otherwise they share the rows of each tile, which may then be twice as large.
#include "kernels/device/cuda_cheap_math.inc"
#include "kernels/device/cuda_tma.inc"
#include "kernels/device/cuda_wgmma.inc"
#include "kernels/device/cuda_tile_order.inc"

extern __shared__ __align__(1024) u8 fm_matmul_memory[];

// 1 + erf(x), for results of a half type. It is within 7e-6 of its value from -2.8 up, and within 2e-4 down to where
// that leaves float's range. The polynomial is a minimax fit of log2(erfc(t)) / t, and keeps falling beyond.
FM_INLINE float fm_one_plus_erf(float x) {
  const float t = fabsf(x);
  float p = fmaf(-3.74126543e-08f, t, 2.06660866e-06f);
  p = fmaf(p, t, -4.9168586e-05f);
  p = fmaf(p, t, 0.000668458117f);
  p = fmaf(p, t, -0.00583222415f);
  p = fmaf(p, t, 0.0350232124f);
  p = fmaf(p, t, -0.153506666f);
  p = fmaf(p, t, -0.91659528f);
  p = fmaf(p, t, -1.62813592f);
  const float tail = fm_cheap_exp2(p * t);
  return x < 0 ? tail : 2 - tail;
}

// Eight neighbouring elements of a row of the result.
typedef fm_vector<u16, 8, 16> fm_results;

// Stands in for the tensor map of an operand that is not aligned as TMA needs.
struct fm_unaligned_matrix { const u16* elements; i32 lines, length; i64 stride; };

// The blocks of a cluster lie `kClusterM` along M, sharing B, or `kClusterN` along N, sharing A.
template <class E, int kTileM, int kTileN, bool kIsPingPong, int kClusterM, int kClusterN, int kStages, bool kIsAKMajor, bool kIsBKMajor>
struct fm_hopper_matmul {
  static constexpr int kBlocks = kClusterM * kClusterN, kConsumersOfTile = kIsPingPong ? 1 : 2;
  static constexpr int kPanelsA = kTileM / fm_panel_side, kPanelsB = kTileN / fm_panel_side;
  static constexpr int kSlices = kPanelsA / kConsumersOfTile;  // A consumer's panels of A.
  static constexpr int kStageBytes = (kPanelsA + kPanelsB) * fm_panel_bytes;
  static constexpr int kWarpBytes = 16 * fm_line_bytes;  // In which a warp turns its sums into vectors.
  static constexpr int kBandRows = 2048;
  static_assert(kClusterM == 1 || kClusterN == 1);

  typedef fm_pipeline<kStages, kBlocks> Pipeline;
  typedef float Sums[kSlices][kTileN / 2];
  struct Corner { i32 row, column; };

  const i32 m, n, k;
  const u32 steps = (k + fm_panel_side - 1) / fm_panel_side;
  const u32 rank = blockIdx.x % kBlocks, first_tile = blockIdx.x / kBlocks, clusters = gridDim.x / kBlocks;
  const fm_tile_order<kBandRows / (kTileM * kClusterM)> order{(u32)(m - 1) / (kTileM * kClusterM) + 1, (u32)(n - 1) / (kTileN * kClusterN) + 1};
  const u32 memory = fm_shared_address(fm_matmul_memory), warp = fm_warp();

  __device__ fm_hopper_matmul(i32 m, i32 n, i32 k) : m(m), n(n), k(k) {}

  // `bias` may be null. `prefetch(element, count)` is told of the elements of a row long before their epilogue.
  // For eight of them, `load(element)` starts reading what `finish(element, results, loaded)` needs. At the edges of
  // the matrix some are finished more than once, so the epilogue must not read what it writes.
  template <class Matrix, class Prefetch, class Load, class Finish>
  __device__ void run(const Matrix& a, const Matrix& b, const u16* bias, Prefetch prefetch, Load load, Finish finish) const {
    constexpr bool kHasMaps = sizeof(Matrix) == sizeof(fm_tensor_map);
    Pipeline pipeline{memory + kStages * kStageBytes + 8 * kWarpBytes};
    if constexpr (kHasMaps) {
      if (threadIdx.x == 32) fm_prefetch_map(a), fm_prefetch_map(b);
    }
    pipeline.initialize(kHasMaps ? 1 : 128, 4 * kConsumersOfTile);
    fm_await_inputs();
    if (warp < 4) {
      asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
      if (!kHasMaps || (warp == 0 && fm_is_elected())) produce<kHasMaps>(pipeline, a, b);
    } else {
      asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
      consume(pipeline, warp / 4 - 1, bias, prefetch, load, finish);
    }
  }

  // It may lie outside the matrix, if that of another block in the cluster does not.
  __device__ Corner corner_of(u32 tile) const {
    const auto place = order.locate(tile);
    return {(i32)(place.row * kClusterM + rank % kClusterM) * kTileM, (i32)(place.column * kClusterN + rank % kClusterN) * kTileN};
  }

  template <bool kHasMaps, class Matrix>
  __device__ void produce(Pipeline& pipeline, const Matrix& a, const Matrix& b) const {
    for (u32 tile = first_tile; tile < order.count(); tile += clusters) {
      const Corner corner = corner_of(tile);
#pragma unroll 1
      for (i32 depth = 0; depth < k; depth += fm_panel_side, pipeline.advance()) {
        const u32 stage = memory + pipeline.stage * kStageBytes, barrier = pipeline.full(pipeline.stage);
        pipeline.wait_until_empty();
        if constexpr (kHasMaps) pipeline.expect(kStageBytes);
        fill<kPanelsA, kIsAKMajor, kClusterN>(stage, a, corner.row, depth, barrier);
        fill<kPanelsB, kIsBKMajor, kClusterM>(stage + kPanelsA * fm_panel_bytes, b, corner.column, depth, barrier);
        if constexpr (!kHasMaps) pipeline.publish();
      }
    }
    pipeline.drain();
  }

  template <int kPanels, bool kIsKMajor, int kSharers, class Matrix>
  __device__ void fill(u32 tile, const Matrix& matrix, i32 first, i32 depth, u32 barrier) const {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      const i32 across = first + panel * fm_panel_side;
      copy<kSharers>(tile + panel * fm_panel_bytes, matrix, kIsKMajor ? across : depth, kIsKMajor ? depth : across, barrier);
    }
  }

  // Each of the blocks that share a panel copies some of its lines for all.
  template <int kSharers>
  __device__ void copy(u32 panel, const fm_tensor_map& map, i32 outer, i32 inner, u32 barrier) const {
    const u32 line = rank % kSharers * (fm_panel_side / kSharers);
    fm_copy_box<kSharers>(panel + line * fm_line_bytes, map, outer + line, inner, barrier);
  }

  template <int kSharers>
  __device__ void copy(u32 panel, const fm_unaligned_matrix& matrix, i32 outer, i32 inner, u32) const {
    const i32 vector = threadIdx.x % 8, start = inner + vector * 8;
#pragma unroll 2
    for (i32 line = threadIdx.x / 8; line < fm_panel_side; line += 16) {
      const u16* source = matrix.elements + (outer + line) * matrix.stride + start;
      fm_results elements;
#pragma unroll
      for (int l = 0; l < 8; ++l) elements.set(l, outer + line < matrix.lines && start + l < matrix.length ? source[l] : 0);
      *(fm_results*)(fm_matmul_memory + (panel - memory) + fm_swizzle(line, vector)) = elements;
    }
  }

  template <class Prefetch, class Load, class Finish>
  __device__ void consume(Pipeline& pipeline, u32 consumer, const u16* bias, Prefetch prefetch, Load load, Finish finish) const {
    const u32 first_slice = kIsPingPong ? 0 : consumer * kSlices;
    if (kIsPingPong && consumer == 1) pipeline.skip(steps);
    for (u32 tile = first_tile + (kIsPingPong ? consumer * clusters : 0); tile < order.count(); tile += (kIsPingPong ? 2 : 1) * clusters) {
      Corner corner = corner_of(tile);
      corner.row += first_slice * fm_panel_side;
      Sums sums;
      start_from_bias(sums, bias, corner.column);
      for (i32 row = threadIdx.x % 128; row < kSlices * fm_panel_side; row += 128) {
        if (corner.row + row < m && corner.column < n) prefetch((i64)(corner.row + row) * n + corner.column, min(kTileN, n - corner.column));
      }
      __syncwarp();
      // Turns also keep a consumer from waiting for a phase so far ahead that an earlier one has its parity.
      if (kIsPingPong && tile != first_tile) asm volatile("bar.sync %0, 256;" ::"r"(1 + consumer) : "memory");
      const u32 last_stage = multiply(pipeline, sums, first_slice);
      if (kIsPingPong && tile + clusters < order.count()) asm volatile("bar.arrive %0, 256;" ::"r"(2 - consumer) : "memory");
      fm_await_wgmmas<0>();
      pipeline.release(last_stage);
      if (kIsPingPong) pipeline.skip(steps);
      run_epilogue(sums, corner, load, finish);
    }
  }

  __device__ void start_from_bias(Sums& sums, const u16* bias, i32 first_column) const {
#pragma unroll
    for (int pair = 0; pair < kTileN / 4; ++pair) {
      const i32 column = first_column + pair / 2 * 8 + threadIdx.x % 4 * 2 + pair % 2;
      const float start = E::widen(bias != nullptr && first_column + pair / 2 * 8 < n ? bias[column] : 0);
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) sums[slice][pair / 2 * 4 + pair % 2] = sums[slice][pair / 2 * 4 + pair % 2 + 2] = start;
    }
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) fm_pin(sums[slice]);
  }

  // Leaves the last step running, and gives its stage.
  __device__ u32 multiply(Pipeline& pipeline, Sums& sums, u32 first_slice) const {
    u32 previous = 0;
#pragma unroll 1
    for (u32 step = 0; step < steps; ++step) {
      const u32 stage = memory + pipeline.stage * kStageBytes;
      pipeline.wait_until_full();
      fm_begin_wgmmas();
#pragma unroll
      for (int part = 0; part < fm_panel_side / 16; ++part) {
#pragma unroll
        for (int slice = 0; slice < kSlices; ++slice) {
          fm_wgmma<kIsAKMajor, kIsBKMajor>(E(), sums[slice], fm_describe<kIsAKMajor>(stage + (first_slice + slice) * fm_panel_bytes, part),
                                           fm_describe<kIsBKMajor>(stage + kPanelsA * fm_panel_bytes, part));
        }
      }
      fm_commit_wgmmas();
      fm_await_wgmmas<1>();
      if (step > 0) pipeline.release(previous);
      previous = pipeline.stage;
      pipeline.advance();
    }
    return previous;
  }

  // A warp passes 16 rows by 64 columns at a time through shared memory, after which each thread has four vectors.
  // The loop is not unrolled, so that a long epilogue compiles quickly and stays in the instruction cache.
  template <class Load, class Finish>
  __device__ void run_epilogue(Sums& sums, Corner corner, Load load, Finish finish) const {
    constexpr int kChunks = kSlices * kPanelsB;
    u32 pairs[kChunks * 16];
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      fm_pin(sums[slice]);
#pragma unroll
      for (int pair = 0; pair < kTileN / 4; ++pair) pairs[slice * kTileN / 4 + pair] = fm_pair(E(), sums[slice][2 * pair], sums[slice][2 * pair + 1]);
    }
    const i32 lane = threadIdx.x % 32;
    const u32 own = kStages * kStageBytes + (warp - 4) * kWarpBytes;
#pragma unroll 1
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const i32 row = corner.row + chunk / kPanelsB * fm_panel_side + warp % 4 * 16, column = corner.column + chunk % kPanelsB * fm_panel_side;
      if (row >= m || column >= n) continue;
      // Threads beyond an edge repeat the last vector. Without branches, the four can be worked on together.
      const i32 vector = min(lane % 8, (n - column) / 8 - 1);
      i32 lines[4];
      i64 elements[4];
      decltype(load(0)) loaded[4];
#pragma unroll
      for (int v = 0; v < 4; ++v) {
        lines[v] = min(v * 4 + lane / 8, m - row - 1);
        elements[v] = (i64)(row + lines[v]) * n + (column + vector * 8);
        loaded[v] = load(elements[v]);
      }
      __syncwarp();
#pragma unroll
      for (int each = 0; each < kChunks; ++each) {
        if (each == chunk) fm_store_pairs(memory + own, pairs + each * 16);
      }
      __syncwarp();
      fm_results results[4];
#pragma unroll
      for (int v = 0; v < 4; ++v) results[v] = *(const fm_results*)(fm_matmul_memory + own + fm_swizzle(lines[v], vector));
#pragma unroll
      for (int v = 0; v < 4; ++v) finish(elements[v], results[v], loaded[v]);
    }
  }
};
