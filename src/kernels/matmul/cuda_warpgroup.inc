// Matmuls on Hopper's warpgroup instructions. A block makes `kRows` rows of 128 columns.
// Its first two warpgroups fill tiles in shared memory, and the other two multiply them.
// The weight is the instruction's first operand, since only the second may be narrow. So the sums come out transposed.
#include "kernels/device/cuda_wgmma.inc"
#include "kernels/matmul/cuda_operands.inc"

extern __shared__ __align__(1024) u8 fm_tiles[];

constexpr int fm_tile_columns = 128, fm_tile_depth = fm_panel_side, fm_loaders = 256;

FM_INLINE u32 fm_tiles_address() { return (u32)__cvta_generic_to_shared(fm_tiles); }

template <bool kIsAligned, class T>
FM_INLINE void fm_request_words(u32 offset, const T* source) {
  if constexpr (kIsAligned) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(fm_tiles_address() + offset), "l"(source) : "memory");
  } else {
#pragma unroll
    for (int n = 0; n < 16 / sizeof(T); ++n) ((T*)(fm_tiles + offset))[n] = source[n];
  }
}

// Tiles of a matrix that is stored as it is used. Rows beyond the last repeat it.
template <class E, int kRows, int kStages, bool kIsAligned>
struct fm_copied_tiles {
  static constexpr int kTileBytes = kRows * fm_line_bytes, kBytes = kStages * kTileBytes;
  static constexpr int kLead = 0;  // The steps by which its requests are ahead of the input's.
  const typename E::Stored* sources[kRows / 32];
  const u32 offset;

  __device__ fm_copied_tiles(u32 offset, const typename E::Stored* matrix, i64 stride, i64 first, i64 rows) : offset(offset) {
#pragma unroll
    for (int n = 0; n < kRows / 32; ++n) sources[n] = matrix + min(first + n * 32 + threadIdx.x / 8, rows - 1) * stride + threadIdx.x % 8 * 8;
  }

  __device__ u32 tile(int step) const { return offset + (u32)step % kStages * kTileBytes; }

  __device__ void prefetch(int first_step, int end) const {
#pragma unroll
    for (int n = 0; n < kRows / 32; ++n) {
      if (!kIsAligned || threadIdx.x % 8 != 0) continue;
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(sources[n] + first_step * fm_tile_depth), "r"(min(end - first_step, 8) * fm_line_bytes));
    }
  }

  __device__ void request(int step) const {
    const u32 target = tile(step) + fm_swizzle(threadIdx.x / 8, threadIdx.x % 8);
#pragma unroll
    for (int n = 0; n < kRows / 32; ++n) fm_request_words<kIsAligned>(target + n * 32 * fm_line_bytes, sources[n] + step * fm_tile_depth);
  }
};

// The `kSplits` blocks of a cluster share the depth of one tile, and then its rows.
template <class E, int kRows, int kDepth, int kSplits, int kStages>
struct fm_warpgroup_matmul {
  static constexpr int kSteps = kDepth / fm_tile_depth, kPitch = fm_tile_columns + 4;

  // One instruction for 256 rows would name more registers than a block of this size starts with.
  static constexpr int kInstructionRows = kRows == 256 ? 128 : kRows, kInstructionSums = kInstructionRows / 2;

  // A tile may be written again two barriers after its step.
  static constexpr int kAhead = kStages - 2;

  // Blocks that run together take this many tiles of rows, so that they find the input in the L2 cache.
  static constexpr u32 kBand = 2048 / kRows;

  const u32 rank = blockIdx.x % kSplits;
  const i32 first_step = rank * kSteps / kSplits, end = (rank + 1) * kSteps / kSplits;
  i64 first_row;
  i32 column_tile;

  __device__ fm_warpgroup_matmul(i64 rows, u32 column_tiles) {
    const u32 tile = blockIdx.x / kSplits, band = tile / (kBand * column_tiles), within = tile % (kBand * column_tiles);
    const u32 height = min(kBand, (u32)((rows + kRows - 1) / kRows) - band * kBand);
    first_row = (i64)(band * kBand + within % height) * kRows;
    column_tile = within / height;
  }

  template <class Weight>
  __device__ void prefetch(const Weight& weight) const {
    if (first_row == 0 && threadIdx.x < fm_loaders) weight.prefetch(first_step, end);
  }

  // Leaves the block's sums in shared memory.
  template <class Input, class Weight>
  __device__ void multiply(Input& input, Weight& weight) const {
    // The shuffle tells the compiler that a warp takes one branch.
    if (__shfl_sync(0xFFFFFFFF, threadIdx.x / fm_loaders, 0) == 0) {
      if constexpr (kRows > 128) asm volatile("setmaxnreg.dec.sync.aligned.u32 80;");
      supply(input, weight);
    } else {
      if constexpr (kRows > 128) asm volatile("setmaxnreg.inc.sync.aligned.u32 176;");
      consume(input, weight);
    }
    synchronize();
  }

  __device__ static void meet() { asm volatile("bar.sync 0;" ::: "memory"); }

  template <class Input, class Weight>
  __device__ void supply(Input& input, Weight& weight) const {
    constexpr bool kDecodes = Weight::kLead > 0;
    auto request = [&](int step) {
      if (step >= first_step && step < end) input.request(step);
      if (step + Weight::kLead < end) weight.request(step + Weight::kLead);
      asm volatile("cp.async.commit_group;" ::: "memory");
    };
#pragma unroll
    for (int n = -Weight::kLead; n < kAhead; ++n) request(first_step + n);
    if constexpr (kDecodes) {
      weight.start(first_step);
      weight.advance(min(first_step + 1, end - 1));
      asm volatile("cp.async.wait_group %0;" ::"n"(kAhead) : "memory");
      __syncwarp();
      weight.read(first_step);
      weight.decode(first_step);
    }
#pragma unroll 1
    for (int step = first_step; step < end; ++step) {
      // Without the fence, the instruction may not see what threads wrote.
      asm volatile("cp.async.wait_group %0;\nfence.proxy.async.shared::cta;" ::"n"(kAhead - 1) : "memory");
      meet();
      if constexpr (kDecodes) {
        weight.read(step + 1);
        weight.advance(min(step + 2, end - 1));
      }
      request(step + kAhead);
      if constexpr (kDecodes) weight.decode(step + 1);
    }
    meet();
  }

  template <class Input, class Weight>
  __device__ void consume(const Input& input, const Weight& weight) const {
    const u32 thread = threadIdx.x % fm_loaders;
    float sums[kRows / kInstructionRows][kInstructionSums] = {};
#pragma unroll 1
    for (int step = first_step; step < end; ++step) {
      meet();
      const u32 left = fm_tiles_address() + weight.tile(step) + thread / 128 * fm_panel_bytes, right = fm_tiles_address() + input.tile(step);
      fm_begin_wgmmas();
#pragma unroll
      for (int k = 0; k < fm_tile_depth / 16; ++k) {
#pragma unroll
        for (int row = 0; row < kRows; row += kInstructionRows) {
          fm_wgmma<true, true>(E(), sums[row / kInstructionRows], fm_describe<true>(left, k), fm_describe<true>(right, k) + row * fm_line_bytes / 16);
        }
      }
      fm_commit_wgmmas();
      fm_await_wgmmas<1>();
    }
    fm_await_wgmmas<0>();
    meet();
    float* const own = (float*)fm_tiles + thread % 4 * 2 * kPitch + thread / 32 * 16 + thread % 32 / 4;
#pragma unroll
    for (auto& part : sums) fm_pin(part);
#pragma unroll
    for (int n = 0; n < kRows / 2; ++n) own[(n / 4 * 8 + n % 2) * kPitch + n % 4 / 2 * 8] = sums[n / kInstructionSums][n % kInstructionSums];
  }

  __device__ static void synchronize() {
    if constexpr (kSplits == 1) __syncthreads();
    else asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
  }

  // A thread finishes four neighbouring columns, in one row of every sixteen.
  __device__ static i32 own_column() { return threadIdx.x % 32 * 4; }

  // Calls `finish(row, totals)` for each of them.
  template <class Finish>
  __device__ void for_each_row(i64 rows, Finish finish) const {
#pragma unroll 4
    for (int row = rank * 16 + threadIdx.x / 32; row < kRows && first_row + row < rows; row += 16 * kSplits) {
      const u32 address = fm_tiles_address() + (row * kPitch + own_column()) * 4;
      float totals[4] = {};
#pragma unroll
      for (int other = 0; other < kSplits; ++other) {
        float part[4];
        u32 mapped = address;
        if constexpr (kSplits > 1) asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(other));
        asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];" : "=f"(part[0]), "=f"(part[1]), "=f"(part[2]), "=f"(part[3]) : "r"(mapped));
#pragma unroll
        for (int l = 0; l < 4; ++l) totals[l] += part[l];
      }
      finish(first_row + row, totals);
    }
    // No block may end while another reads its sums.
    if constexpr (kSplits > 1) asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory");
  }
};
