// A persistent matmul for Hopper: A [M, K] times B [N, K] transposed, plus a bias, and then an epilogue.
//
// A block has three warpgroups. The producer fills a ring of stages, each 64 deep, and runs ahead from tile to tile.
// The two consumers multiply. In ping-pong they take alternate tiles, so that the epilogue of one runs beside the
// products of the other. Otherwise they share the rows of each tile, which may then be twice as large.
#include "kernels/device/cuda_cheap_math.inc"
#include "kernels/device/cuda_tma.inc"
#include "kernels/device/cuda_wgmma.inc"
#include "kernels/device/cuda_tile_order.inc"
#include "kernels/hopper_matmul/cuda_operands.inc"

extern __shared__ __align__(1024) u8 fm_matmul_memory[];

// What a thread has of the 16 rows by 64 columns that its warp finishes at a time: eight columns of four rows.
// Threads beyond an edge of the matrix repeat the last row or the last columns.
struct fm_chunk {
  i32 first_row, first_column;  // The warp's.
  i32 column, lines[4];         // The lines count from that row.
  i64 elements[4];
};

// The blocks of a cluster lie `kClusterM` along M, sharing B, or `kClusterN` along N, sharing A. A step has `kParts`
// products of depth 16, which are fewer than four only if K is that short.
template <class E, int kTileM, int kTileN, bool kIsPingPong, int kClusterM, int kClusterN, int kStages, int kParts, bool kIsAKMajor, bool kIsBKMajor>
struct fm_hopper_matmul {
  static constexpr int kBlocks = kClusterM * kClusterN, kConsumersOfTile = kIsPingPong ? 1 : 2;
  static constexpr int kSlices = kTileM / fm_panel_side / kConsumersOfTile;  // A consumer's panels of A.
  static constexpr int kChunksOfSlice = (kTileN + fm_panel_side - 1) / fm_panel_side, kChunks = kSlices * kChunksOfSlice;
  static constexpr int kStageBytes = (kTileM + kTileN) * fm_line_bytes;
  static constexpr int kWarpBytes = 16 * fm_line_bytes;  // In which a warp turns its sums into vectors.
  static constexpr int kBandRows = 2048;
  static_assert(kClusterM == 1 || kClusterN == 1);

  typedef fm_pipeline<kStages, kBlocks> Pipeline;
  typedef float Sums[kSlices][kTileN / 2];
  typedef u32 Pairs[kSlices][kTileN / 4];
  struct Corner { i32 row, column; };

  const i32 m, n, k, taps;  // K is that of one tap.
  const u32 steps = (k + fm_panel_side - 1) / fm_panel_side * taps;
  const u32 rank = blockIdx.x % kBlocks, first_tile = blockIdx.x / kBlocks, clusters = gridDim.x / kBlocks;
  const fm_tile_order<kBandRows / (kTileM * kClusterM)> order{(u32)(m - 1) / (kTileM * kClusterM) + 1, (u32)(n - 1) / (kTileN * kClusterN) + 1};
  const u32 memory = fm_shared_address(fm_matmul_memory), warp = fm_warp();

  __device__ fm_hopper_matmul(i32 m, i32 n, i32 k, i32 taps) : m(m), n(n), k(k), taps(taps) {}

  // `bias` may be null. `load(chunk)` starts reading what `finish(chunk, results, loaded)` needs. Since some elements
  // are finished more than once, the epilogue must not read what it writes.
  template <class A, class B, class Load, class Finish>
  __device__ void run(const A& a, const B& b, const u16* bias, Load load, Finish finish) const {
    Pipeline pipeline{memory + kStages * kStageBytes + 8 * kWarpBytes};
    if constexpr (A::kUsesTma) {
      if (threadIdx.x == 32) fm_prefetch_map(a.map), fm_prefetch_map(b.map);
    }
    pipeline.initialize(A::kUsesTma ? 1 : 128, 4 * kConsumersOfTile);
    fm_await_inputs();
    if (warp < 4) {
      asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
      if (!A::kUsesTma || (warp == 0 && fm_is_elected())) produce(pipeline, a, b);
    } else {
      asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
      consume(pipeline, warp / 4 - 1, bias, load, finish);
    }
  }

  // It may lie outside the matrix, if that of another block in the cluster does not.
  __device__ Corner corner_of(u32 tile) const {
    const auto place = order.locate(tile);
    return {(i32)(place.row * kClusterM + rank % kClusterM) * kTileM, (i32)(place.column * kClusterN + rank % kClusterN) * kTileN};
  }

  template <class A, class B>
  __device__ void produce(Pipeline& pipeline, const A& a, const B& b) const {
    for (u32 tile = first_tile; tile < order.count(); tile += clusters) {
      const Corner corner = corner_of(tile);
      const auto first_of_a = a.seek(corner.row);
      const auto first_of_b = b.seek(corner.column);
#pragma unroll 1
      for (i32 tap = 0; tap < taps; ++tap) {
#pragma unroll 1
        for (i32 depth = 0; depth < k; depth += fm_panel_side, pipeline.advance()) {
          const u32 stage = memory + pipeline.stage * kStageBytes, barrier = pipeline.full(pipeline.stage);
          pipeline.wait_until_empty();
          if constexpr (A::kUsesTma) pipeline.expect(kStageBytes);
          a.fill(stage, first_of_a, tap, depth, barrier);
          b.fill(stage + kTileM * fm_line_bytes, first_of_b, tap, depth, barrier);
          if constexpr (!A::kUsesTma) pipeline.publish();
        }
      }
    }
    pipeline.drain();
  }

  template <class Load, class Finish>
  __device__ void consume(Pipeline& pipeline, u32 consumer, const u16* bias, Load load, Finish finish) const {
    const u32 first_slice = kIsPingPong ? 0 : consumer * kSlices;
    if (kIsPingPong && consumer == 1) pipeline.skip(steps);
    for (u32 tile = first_tile + (kIsPingPong ? consumer * clusters : 0); tile < order.count(); tile += (kIsPingPong ? 2 : 1) * clusters) {
      Corner corner = corner_of(tile);
      corner.row += first_slice * fm_panel_side + warp % 4 * 16;
      Sums sums;
      start_from_bias(sums, bias, corner.column);
      // What is loaded waits in registers, if the sums leave enough of them.
      constexpr bool kLoadsEarly = sizeof(Sums) + sizeof(load({})) <= 4 * 192;
      decltype(load({})) loaded;
      if constexpr (kLoadsEarly) loaded = load(locate(corner, 0));
      // Turns also keep a consumer from waiting for a phase so far ahead that an earlier one has its parity.
      if (kIsPingPong && tile != first_tile) asm volatile("bar.sync %0, 256;" ::"r"(1 + consumer) : "memory");
      const u32 last_stage = multiply(pipeline, sums, first_slice);
      if (kIsPingPong && tile + clusters < order.count()) asm volatile("bar.arrive %0, 256;" ::"r"(2 - consumer) : "memory");
      fm_await_wgmmas<0>();
      pipeline.release(last_stage);
      if (kIsPingPong) pipeline.skip(steps);
      Pairs pairs;
      round(sums, pairs);
      if constexpr (!kLoadsEarly) loaded = load(locate(corner, 0));
      run_epilogue(pairs, corner, loaded, load, finish);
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
    u32 step = 0;
#pragma unroll 1
    do {
      const u32 stage = memory + pipeline.stage * kStageBytes;
      pipeline.wait_until_full();
      fm_begin_wgmmas();
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
#pragma unroll
        for (int slice = 0; slice < kSlices; ++slice) {
          fm_wgmma<kIsAKMajor, kIsBKMajor>(E(), sums[slice], fm_describe<kIsAKMajor>(stage + (first_slice + slice) * fm_panel_bytes, part),
                                           fm_describe<kIsBKMajor>(stage + kTileM * fm_line_bytes, part));
        }
      }
      fm_commit_wgmmas();
      fm_await_wgmmas<1>();
      if (step > 0) pipeline.release(previous);
      previous = pipeline.stage;
      pipeline.advance();
    } while (++step < steps);
    return previous;
  }

  __device__ static void round(Sums& sums, Pairs& pairs) {
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      fm_pin(sums[slice]);
#pragma unroll
      for (int pair = 0; pair < kTileN / 4; ++pair) pairs[slice][pair] = fm_pair(E(), sums[slice][2 * pair], sums[slice][2 * pair + 1]);
    }
  }

  // Without branches at the edges, a thread's four vectors can be worked on together. Even a chunk that lies outside
  // the matrix gives elements within it.
  __device__ fm_chunk locate(Corner corner, int position) const {
    const i32 lane = threadIdx.x % 32;
    fm_chunk chunk{corner.row + position / kChunksOfSlice * fm_panel_side, corner.column + position % kChunksOfSlice * fm_panel_side};
    chunk.column = min(chunk.first_column + lane % 8 * 8, min(n, corner.column + kTileN) - 8);
#pragma unroll
    for (int v = 0; v < 4; ++v) {
      chunk.lines[v] = min(v * 4 + lane / 8, m - chunk.first_row - 1);
      chunk.elements[v] = (i64)(chunk.first_row + chunk.lines[v]) * n + chunk.column;
    }
    return chunk;
  }

  // A warp passes one chunk at a time through shared memory, and loads for the next one meanwhile if it has the registers.
  // The loop is not unrolled, so that a long epilogue compiles quickly and stays in the instruction cache.
  template <class Loaded, class Load, class Finish>
  __device__ void run_epilogue(const Pairs& pairs, Corner corner, Loaded next, Load load, Finish finish) const {
    constexpr bool kLoadsAhead = sizeof(Pairs) + 2 * sizeof(Loaded) <= 4 * 160;
    const u32 own = kStages * kStageBytes + (warp - 4) * kWarpBytes;
#pragma unroll 1
    for (int position = 0; position < kChunks; ++position) {
      const fm_chunk chunk = locate(corner, position);
      const Loaded loaded = next;
      if (kLoadsAhead && position + 1 < kChunks) next = load(locate(corner, position + 1));
      if (chunk.first_row < m && chunk.first_column < n) {
        __syncwarp();
#pragma unroll
        for (int each = 0; each < kChunks; ++each) {
          const int first = each % kChunksOfSlice * fm_panel_side;
          if (each == position) fm_store_pairs(memory + own, pairs[each / kChunksOfSlice] + first / 4, min(fm_panel_side, kTileN - first));
        }
        __syncwarp();
        fm_results results[4];
#pragma unroll
        for (int v = 0; v < 4; ++v)
          results[v] = *(const fm_results*)(fm_matmul_memory + own + fm_swizzle(chunk.lines[v], (chunk.column - chunk.first_column) / 8));
        finish(chunk, results, loaded);
      }
      if (!kLoadsAhead && position + 1 < kChunks) next = load(locate(corner, position + 1));
    }
  }
};
