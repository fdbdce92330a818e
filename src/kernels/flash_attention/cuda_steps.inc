// What the two passes of attention on Hopper share.
//
// A block has three warpgroups. In the first, one warp finds the block's tiles and one thread copies their operands. The
// other two, the consumers, each take 64 lines of every tile. A step covers a tile, or half the length of its lines.
#include "kernels/device/cuda_tma.inc"
#include "kernels/device/cuda_wgmma.inc"
#include "kernels/flash_attention/cuda_scores.inc"

extern __shared__ __align__(1024) u8 fm_flash_memory[];

constexpr int fm_warp_bytes = 16 * fm_line_bytes;

// The first of a consumer thread's two lines in a tile. The other is eight further.
FM_INLINE i32 fm_own_line() { return (threadIdx.x / 32 - 4) * 16 + threadIdx.x % 32 / 4; }

// Finding the next tile can take many trips to global memory, so the warp that does it runs far ahead of the copies.
struct fm_visit_queue {
  static constexpr int kLength = 16, kBytes = kLength * sizeof(fm_visit) + fm_pipeline<kLength, 1>::kBytes;
  fm_visit* const visits;
  fm_pipeline<kLength, 1> pipeline{fm_shared_address(visits + kLength)};

  template <class Tasks>
  __device__ void fill(const Tasks& tasks, const u32* order) {
    tasks.walk(order, [&](const fm_visit& visit) {
      pipeline.wait_until_empty();
      if (threadIdx.x % 32 == 0) visits[pipeline.stage] = visit, fm_arrive(pipeline.full(pipeline.stage));
      __syncwarp();
      pipeline.advance();
    });
  }

  // One thread calls `copy(visit, is_first_of_task)` for each step.
  template <int kStepLength, bool kIsByKeys, int kParts, class Copy>
  __device__ void drain(const fm_tasks<kIsByKeys, kParts>& tasks, Copy copy) {
    bool is_first = true;
    for (u32 tasks_left = tasks.rounds(); tasks_left > 0; tasks_left -= is_first) {
      pipeline.wait_until_full();
      fm_visit visit = visits[pipeline.stage];
      fm_arrive(pipeline.empty(pipeline.stage)), pipeline.advance();
      const u32 flags = visit.flags;
#pragma unroll 1
      for (int left = fm_tile_side / kStepLength; left > 0; --left, (kIsByKeys ? visit.query : visit.key) += kStepLength) {
        visit.flags = left == 1 ? flags : flags & ~fm_visit::kIsLast;
        copy(visit, is_first);
        is_first = visit.flags & fm_visit::kIsLast;
      }
    }
  }
};

// Copies `kLines` positions of one head, as panels of that many lines.
template <int kPanels, int kLines>
FM_INLINE void fm_copy_positions(u32 tile, const fm_tensor_map& map, i32 batch, i32 head, i32 first, u32 barrier) {
#pragma unroll
  for (int panel = 0; panel < kPanels; ++panel)
    fm_copy_box(tile + panel * kLines * fm_line_bytes, map, batch, head, first, panel * fm_panel_side, barrier);
}

// The same, slowly, for a tensor whose address TMA does not take.
template <int kPanels, int kLines>
FM_INLINE void fm_copy_positions(u32 tile, const fm_heads<const u16, false>& heads, i32 batch, i32 head, i32 first, u32 barrier) {
  u8* target = fm_flash_memory + (tile - fm_shared_address(fm_flash_memory));
#pragma unroll 1
  for (int n = 0; n < kPanels * kLines * 8; ++n)
    *(fm_words*)(target + fm_swizzle(n / 8, n % 8)) = heads.load(batch, head, first + n / 8 % kLines, n / 8 / kLines * fm_panel_side + n % 8 * 8);
  fm_fence_stores();
  __threadfence_block();
  asm volatile("mbarrier.complete_tx.shared::cta.b64 [%0], %1;" ::"r"(barrier), "n"(kPanels * kLines * fm_line_bytes) : "memory");
}

// Starts `sums = a @ b` over `kDepth`. Each is in shared memory, as panels of so many lines.
template <class E, int kDepth, bool kIsKMajor, int kLinesA, int kLinesB, int kCount>
FM_INLINE void fm_start_product(float (&sums)[kCount], u32 a, u32 b) {
  fm_begin_wgmmas();
#pragma unroll
  for (int k = 0; k < (kDepth + 15) / 16; ++k)
    fm_wgmma<kIsKMajor, kIsKMajor>(E(), sums, fm_describe<kIsKMajor, kLinesA>(a, k), fm_describe<kIsKMajor, kLinesB>(b, k), k > 0);
  fm_commit_wgmmas();
}

// The same where `a` is an earlier product in pairs, and `b` has a line for each of its columns. It may add to the sums.
template <class E, int kCount, int kPairs>
FM_INLINE void fm_start_product(float (&sums)[kCount], const u32 (&a)[kPairs], u32 b, bool adds) {
#pragma unroll
  for (int k = 0; k < kPairs / 4; ++k) fm_wgmma<false>(E(), sums, a + 4 * k, fm_describe<false, 4 * kPairs>(b, k), adds || k > 0);
  fm_commit_wgmmas();
}

// A warp stores its sixteen rows of sums from this position and feature on, times a factor for each of a thread's two.
// They become vectors in `fm_warp_bytes` of shared memory.
template <class E, int kCount>
FM_INLINE void fm_store_rows(const float (&sums)[kCount], float upper, float lower, u8* staging, const fm_heads<u16>& heads, i32 batch, i32 head,
                             i32 position, i32 feature) {
  const i32 line = threadIdx.x % 32 / 8, vector = threadIdx.x % 8;
  position += line, feature += vector * 8;
  u16* target = heads.row(batch, head, position) + feature;
#pragma unroll
  for (int panel = 0; panel < kCount / 32; ++panel) {
    u32 pairs[16];
#pragma unroll
    for (int n = 0; n < 16; ++n) {
      const float factor = n % 2 == 0 ? upper : lower;
      pairs[n] = fm_pair(E(), sums[32 * panel + 2 * n] * factor, sums[32 * panel + 2 * n + 1] * factor);
    }
    fm_store_pairs(fm_shared_address(staging), pairs);
    __syncwarp();
    fm_words vectors[4];
#pragma unroll
    for (int n = 0; n < 4; ++n) vectors[n] = *(const fm_words*)(staging + fm_swizzle(line + 4 * n, vector));
    __syncwarp();
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      if (position + 4 * n >= heads.positions || feature + panel * fm_panel_side >= heads.features) continue;
      // Left to itself, the compiler splits a store under a condition into four.
      asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(target + 4 * n * heads.stride + panel * fm_panel_side),
                   "r"(vectors[n].at[0]), "r"(vectors[n].at[1]), "r"(vectors[n].at[2]), "r"(vectors[n].at[3]) : "memory");
    }
  }
}
