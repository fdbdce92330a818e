// How the blocks of `cuda_matmul.inc` share out its work. Each kind of work numbers its tiles, and gives a task for each.
#include "kernels/device/cuda_tile_order.inc"

extern __shared__ __align__(1024) u8 fm_matmul_memory[];

// One tile of one of the kernel's matmuls, which are its members. A member may be a stack of matrices.
struct fm_task {
  i32 member, matrix;
  i32 row, column;  // The tile may lie outside the matrix, if that of another block in the cluster does not.
  i32 m, n;         // Where its rows and its columns end.
  i32 first_step, steps;
  i32 first_depth, depth;  // The part of K that a group has.
  i64 first_element;       // Of the matrix, in the result.
};

// In ping-pong the two consumers take alternate tiles, so that the epilogue of one runs beside the products of the other.
// Otherwise they share the rows of each tile, which may then be twice as large.
//
// The blocks of a cluster lie `ClusterM` along M, sharing B, or `ClusterN` along N, sharing A, or `Splits` along K.
// With two `Weights`, each half of a tile has the same columns of one of them.
template <int M, int N, bool IsPingPong, int ClusterM, int ClusterN, int Splits, int Stages, int Weights>
struct fm_tiling {
  static constexpr int kM = M, kN = N, kSplits = Splits, kStages = Stages, kWeights = Weights, kWidth = N / Weights;
  static constexpr bool kIsPingPong = IsPingPong;
  static constexpr int kSharers = ClusterM * ClusterN, kBlocks = kSharers * Splits;
  static constexpr int kBandRows = 2048;
  static_assert((ClusterM > 1) + (ClusterN > 1) + (Splits > 1) <= 1 && (IsPingPong || Splits == 1));

  // Shared memory has the stages, room for each warp to turn its sums into vectors, the mbarriers and a table of groups.
  static constexpr int kStageBytes = (M + N) * fm_line_bytes, kWarpBytes = 16 * fm_line_bytes;
  static constexpr int kWarpsAt = Stages * kStageBytes, kBarriersAt = kWarpsAt + 8 * kWarpBytes;
  static constexpr int kTableAt = kBarriersAt + fm_pipeline<Stages, kSharers>::kBytes;

  FM_INLINE u32 rank() { return blockIdx.x % kBlocks; }

  FM_INLINE fm_tile_order<kBandRows / (M * ClusterM)> order(i32 m, i32 n) {
    return {((u32)m + M * ClusterM - 1) / (M * ClusterM), ((u32)n + kWidth * ClusterN - 1) / (kWidth * ClusterN)};
  }

  // Puts the task at one of the tiles of its rows from `first_row` on.
  FM_INLINE void place(fm_task& task, u32 tile, i32 first_row = 0) {
    const auto place = order(task.m - first_row, task.n).locate(tile);
    task.row = first_row + (i32)(place.row * ClusterM + rank() % ClusterM) * M;
    task.column = (i32)(place.column * ClusterN + rank() % ClusterN) * kWidth;
  }
};

struct fm_member { i32 m, n, steps, matrices; };

enum fm_stacking {
  fm_one_matrix,
  fm_batch,
  fm_parts_of_k,  // Each matrix of the result has the next steps of the same operands.
};

// `prepare` gives the number of tiles.
template <class Tiling, int kMembers, fm_stacking kStacking>
struct fm_even_work {
  static constexpr bool kHasTable = false, kIsRagged = false;
  fm_member members[kMembers];

  FM_INLINE u32 tiles_of(fm_member member) {
    return Tiling::order(member.m, member.n).count() * (kStacking == fm_one_matrix ? 1 : member.matrices);
  }

  __device__ u32 prepare() const {
    u32 count = 0;
#pragma unroll
    for (int member = 0; member < kMembers; ++member) count += tiles_of(members[member]);
    return count;
  }

  __device__ fm_task task(u32 tile) const {
    fm_task task{};
    fm_member own = members[0];
#pragma unroll
    for (int next = 1; next < kMembers; ++next) {
      if (task.member == next - 1 && tile >= tiles_of(own)) tile -= tiles_of(own), task.member = next, own = members[next];
    }
    task.m = own.m, task.n = own.n, task.steps = own.steps;
    if constexpr (kStacking != fm_one_matrix) {
      const u32 of_matrix = Tiling::order(own.m, own.n).count();
      task.matrix = tile / of_matrix, tile %= of_matrix;
      task.first_element = (i64)task.matrix * own.m * own.n;
      if (kStacking == fm_parts_of_k) task.first_step = task.matrix * own.steps;
    }
    Tiling::place(task, tile);
    return task;
  }
};

// What each lane and those before it have, combined.
template <class F>
FM_INLINE i32 fm_scan_lanes(i32 value, F combine) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const i32 earlier = __shfl_up_sync(0xFFFFFFFF, value, distance);
    if (threadIdx.x % 32 >= distance) value = combine(value, earlier);
  }
  return value;
}

// Groups whose ends are known only on the device. They divide the rows of A and of the result, and each has a matrix of B.
// Or else they divide K, and each has a matrix of the result. Ends that fall or lie outside are moved within bounds.
template <class Tiling, bool kDividesRows>
struct fm_grouped_work {
  static constexpr bool kHasTable = true, kIsRagged = kDividesRows;
  fm_member member;
  const i32* ends;
  i32 total;  // The size that is divided.

  // One more group has the rows beyond the last end. Their sums mean nothing, but an epilogue may mask them.
  __device__ i32* starts() const { return (i32*)(fm_matmul_memory + Tiling::kTableAt); }
  __device__ i32* first_tiles() const { return starts() + member.matrices + 2; }

  // Every thread of the block calls it.
  __device__ u32 prepare() const {
    for (i32 group = threadIdx.x; group <= member.matrices; group += blockDim.x)
      starts()[group + 1] = group < member.matrices ? min(ends[group], total) : total;
    __syncthreads();
    if (threadIdx.x < 32) {
      i32 start = 0, tiles = 0;
      if (threadIdx.x == 0) starts()[0] = first_tiles()[0] = 0;
      for (i32 first = 0; first <= member.matrices; first += 32) {
        const i32 group = first + threadIdx.x;
        const bool exists = group <= member.matrices;
        const i32 end = fm_scan_lanes(max(exists ? starts()[group + 1] : 0, start), [](i32 x, i32 y) { return max(x, y); });
        const i32 before = __shfl_up_sync(0xFFFFFFFF, end, 1), rows = end - (threadIdx.x == 0 ? start : before);
        tiles += fm_scan_lanes(Tiling::order(rows, member.n).count(), [](i32 x, i32 y) { return x + y; });
        if (exists) starts()[group + 1] = end, first_tiles()[group + 1] = tiles;
        start = __shfl_sync(0xFFFFFFFF, end, 31), tiles = __shfl_sync(0xFFFFFFFF, tiles, 31);
      }
    }
    __syncthreads();
    if constexpr (!kDividesRows) return Tiling::order(member.m, member.n).count() * member.matrices;
    return __shfl_sync(0xFFFFFFFF, first_tiles()[member.matrices + 1], 0);
  }

  __device__ fm_task task(u32 tile) const {
    fm_task task{};
    task.n = member.n;
    if constexpr (kDividesRows) {
      i32 group = 0;
      for (i32 last = member.matrices; group < last;) {
        const i32 middle = (group + last + 1) / 2;
        if (first_tiles()[middle] <= tile) group = middle;
        else last = middle - 1;
      }
      task.matrix = min(group, member.matrices - 1), task.m = starts()[group + 1], task.steps = member.steps;
      Tiling::place(task, tile - first_tiles()[group], starts()[group]);
    } else {
      const u32 of_matrix = Tiling::order(member.m, member.n).count();
      task.matrix = tile / of_matrix, task.m = member.m;
      task.first_depth = starts()[task.matrix], task.depth = starts()[task.matrix + 1] - task.first_depth;
      task.steps = max((task.depth + fm_panel_side - 1) / fm_panel_side, 1);
      task.first_element = (i64)task.matrix * member.m * member.n;
      Tiling::place(task, tile % of_matrix);
    }
    return task;
  }
};
