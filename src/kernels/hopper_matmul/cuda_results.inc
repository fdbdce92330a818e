// What a consumer of `cuda_matmul.inc` does with the sums of a tile.

// What a thread has of the 16 rows by 64 columns that its warp finishes at a time: eight columns of four rows.
// Threads beyond an edge of the matrix repeat the last row or the last columns.
struct fm_chunk {
  i32 first_row, first_column;  // The warp's.
  i32 column, lines[4];         // The lines count from that row.
  i64 elements[4];
};

// `task.row` is the warp's first row in all of these.
template <class Tiling>
struct fm_tile_sums {
  static constexpr int kSlices = Tiling::kM / fm_panel_side / (Tiling::kIsPingPong ? 1 : 2);  // Its panels of A.
  typedef float Sums[kSlices][Tiling::kN / 2];

  // `biases` has a pointer for each weight, which may be null.
  template <class E>
  FM_INLINE void start(Sums& sums, const fm_task& task, const u16* const* biases) {
#pragma unroll
    for (int pair = 0; pair < Tiling::kN / 4; ++pair) {
      const u16* bias = biases[pair * 4 / Tiling::kWidth];
      const i32 first = task.column + pair / 2 * 8 % Tiling::kWidth;
      const float start = E::widen(bias != nullptr && first < task.n ? bias[first + threadIdx.x % 4 * 2 + pair % 2] : 0);
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) sums[slice][pair / 2 * 4 + pair % 2] = sums[slice][pair / 2 * 4 + pair % 2 + 2] = start;
    }
    pin(sums);
  }

  FM_INLINE void pin(Sums& sums) {
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) fm_pin(sums[slice]);
  }

  // Calls `use(row, column, first, second)` for each two neighbouring sums, counting from the warp's corner.
  template <class Use>
  FM_INLINE void for_each_pair(const Sums& sums, Use use) {
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
#pragma unroll
      for (int pair = 0; pair < Tiling::kN / 4; ++pair)
        use(slice * fm_panel_side + pair % 2 * 8 + threadIdx.x % 32 / 4, pair / 2 * 8 + threadIdx.x % 4 * 2, sums[slice][2 * pair], sums[slice][2 * pair + 1]);
    }
  }
};

// Stores the sums as they are, in the tensor that `result_of(task)` gives.
template <class Tiling, class ResultOf>
struct fm_float_results {
  ResultOf result_of;

  struct Early {};
  __device__ void load_early(const fm_task&, Early&) const {}

  __device__ void finish(const fm_task& task, typename fm_tile_sums<Tiling>::Sums& sums, Early) const {
    float* const corner = result_of(task) + task.first_element + (i64)task.row * task.n + task.column;
    fm_tile_sums<Tiling>::for_each_pair(sums, [&](i32 row, i32 column, float first, float second) {
      if (task.row + row < task.m && task.column + column < task.n) *(float2*)(corner + (i64)row * task.n + column) = {first, second};
    });
  }
};

// Rounds the sums, and runs an epilogue on them. `load(task, chunk, has_new_rows, loaded)` starts reading what
// `run(task, chunk, results, partners, loaded)` needs. The partners are the results of the second weight, or else those
// whose column differs in the bit `kMirror`. Some elements are finished more than once, so it must not read what it writes.
template <class E, class Tiling, int kMirror, class Loaded, class Load, class Run>
struct fm_rounded_results {
  typedef fm_tile_sums<Tiling> Tile;
  typedef typename Tile::Sums Sums;
  typedef u32 Pairs[Tile::kSlices][Tiling::kN / 4];
  static constexpr int kWidth = Tiling::kWidth, kSplits = Tiling::kSplits;
  static constexpr int kChunksOfSlice = (kWidth + fm_panel_side - 1) / fm_panel_side, kChunks = Tile::kSlices * kChunksOfSlice;
  static constexpr bool kHasPartners = Tiling::kWeights == 2 || kMirror != 0;
  static constexpr int kFloatPitch = Tiling::kN + 8;

  Load load;
  Run run;

  // What is loaded waits in registers, if the sums leave enough of them.
  typedef Loaded Early;
  static constexpr bool kLoadsEarly = sizeof(Sums) + sizeof(Early) <= 4 * 192;
  static constexpr bool kLoadsAhead = sizeof(Pairs) + 2 * sizeof(Early) + (kHasPartners ? 128 : 0) <= 4 * 160;

  // The blocks that share K also share the chunks.
  FM_INLINE int first_position() { return (Tiling::rank() + fm_warp()) % kSplits; }

  __device__ void load_early(const fm_task& task, Loaded& loaded) const {
    if constexpr (kLoadsEarly) load_for(task, first_position(), loaded);
  }

  // The threads of a partial chunk have other columns than in a whole one.
  __device__ void load_for(const fm_task& task, int position, Loaded& loaded) const {
    load(task, locate(task, position), position % kChunksOfSlice == 0 || kWidth % fm_panel_side != 0 || kSplits > 1, loaded);
  }

  __device__ void finish(const fm_task& task, Sums& sums, Loaded& loaded) const {
    if constexpr (kSplits == 1) {
      Pairs pairs;
#pragma unroll
      for (int n = 0; n < Tile::kSlices * Tiling::kN / 4; ++n) {
        const int slice = n / (Tiling::kN / 4), pair = n % (Tiling::kN / 4);
        pairs[slice][pair] = fm_pair(E(), sums[slice][2 * pair], sums[slice][2 * pair + 1]);
      }
      for_each_chunk(task, loaded, [&](const fm_chunk& chunk, int position, auto& results, auto& partners) {
        const i32 column = chunk.column - chunk.first_column;
        stage<0>(pairs, position);
        read_staged(chunk, column, results);
        if constexpr (Tiling::kWeights == 2) stage<1>(pairs, position);
        if constexpr (kMirror == fm_panel_side) stage<0>(pairs, position ^ 1);
        if constexpr (kHasPartners) read_staged(chunk, column ^ kMirror % fm_panel_side, partners);
      });
    } else {
      // The block has no other tile, so its stages are free once all of its warps have multiplied.
      asm volatile("bar.sync 1, 128;" ::: "memory");
      const i32 first_row = fm_warp() % 4 * 16;
      Tile::for_each_pair(sums, [&](i32 row, i32 column, float first, float second) {
        *(float2*)((float*)fm_matmul_memory + (first_row + row) * kFloatPitch + column) = {first, second};
      });
      fm_meet_cluster<true>();
      for_each_chunk(task, loaded, [&](const fm_chunk& chunk, int, auto& results, auto& partners) {
        const i32 row = first_row + chunk.first_row - task.row, column = chunk.column - task.column;
        add_splits(chunk, row, column, results);
        if constexpr (kHasPartners) add_splits(chunk, row, kMirror != 0 ? column ^ kMirror : column + kWidth, partners);
      });
      // No block may end while another reads its sums.
      fm_meet_cluster<false>();
    }
  }

  // Without branches at the edges, a thread's four vectors can be worked on together. Even a chunk that lies outside
  // the matrix gives elements within it.
  FM_INLINE fm_chunk locate(const fm_task& task, int position) {
    const i32 lane = threadIdx.x % 32;
    fm_chunk chunk{task.row + position / kChunksOfSlice * fm_panel_side, task.column + position % kChunksOfSlice * fm_panel_side};
    chunk.column = min(chunk.first_column + lane % 8 * 8, min(task.n, task.column + kWidth) - 8);
#pragma unroll
    for (int v = 0; v < 4; ++v) {
      chunk.lines[v] = min(v * 4 + lane / 8, task.m - chunk.first_row - 1);
      chunk.elements[v] = task.first_element + (i64)(chunk.first_row + chunk.lines[v]) * task.n + chunk.column;
    }
    return chunk;
  }

  // A warp loads for its next chunk meanwhile, if it has the registers.
  // The loop is not unrolled, so that a long epilogue compiles quickly and stays in the instruction cache.
  template <class Fetch>
  __device__ void for_each_chunk(const fm_task& task, Loaded& next, Fetch fetch) const {
    if constexpr (!kLoadsEarly) load_for(task, first_position(), next);
#pragma unroll 1
    for (int position = first_position(); position < kChunks; position += kSplits) {
      const fm_chunk chunk = locate(task, position);
      const Loaded loaded = next;
      const bool has_next = position + kSplits < kChunks;
      if (kLoadsAhead && has_next) load_for(task, position + kSplits, next);
      if (chunk.first_row < task.m && chunk.first_column < task.n) {
        fm_results results[4], partners[4];
        fetch(chunk, position, results, partners);
        run(task, chunk, results, partners, loaded);
      }
      if (!kLoadsAhead && has_next) load_for(task, position + kSplits, next);
    }
  }

  FM_INLINE u32 own_bytes() { return Tiling::kWarpsAt + (threadIdx.x / 32 - 4) * Tiling::kWarpBytes; }

  // A warp turns a chunk into vectors by passing it through shared memory.
  template <int kWeight>
  FM_INLINE void stage(const Pairs& pairs, int position) {
    __syncwarp();
#pragma unroll
    for (int each = 0; each < kChunks; ++each) {
      const int first = each % kChunksOfSlice * fm_panel_side;
      if (each != position) continue;
      fm_store_pairs(fm_shared_address(fm_matmul_memory) + own_bytes(), pairs[each / kChunksOfSlice] + (kWeight * kWidth + first) / 4,
                     min(fm_panel_side, kWidth - first));
    }
    __syncwarp();
  }

  FM_INLINE void read_staged(const fm_chunk& chunk, i32 column, fm_results (&results)[4]) {
#pragma unroll
    for (int v = 0; v < 4; ++v) results[v] = *(const fm_results*)(fm_matmul_memory + own_bytes() + fm_swizzle(chunk.lines[v], column / 8));
  }

  // In the order of the blocks, so that every run gives the same bits.
  FM_INLINE void add_splits(const fm_chunk& chunk, i32 row, i32 column, fm_results (&results)[4]) {
#pragma unroll
    for (int v = 0; v < 4; ++v) {
      const u32 address = fm_shared_address(fm_matmul_memory) + ((row + chunk.lines[v]) * kFloatPitch + column) * 4;
      float totals[8] = {};
#pragma unroll
      for (int n = 0; n < 2 * kSplits; ++n) {
        const float4 part = fm_load_from_block(n / 2, address + n % 2 * 16);
        float* const half = totals + n % 2 * 4;
        half[0] += part.x, half[1] += part.y, half[2] += part.z, half[3] += part.w;
      }
      fm_words words;
#pragma unroll
      for (int word = 0; word < 4; ++word) words.at[word] = fm_pair(E(), totals[2 * word], totals[2 * word + 1]);
      results[v] = (const fm_results&)words;
    }
  }
};
