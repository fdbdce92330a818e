// A persistent matmul for Hopper: A [M, K] times B [N, K] transposed, or a sum of such terms, plus a bias.
//
// The first warpgroup of a block is the producer. It fills a ring of stages, each 64 deep, and runs ahead from tile to
// tile. The other two are consumers, which multiply.
#include "kernels/device/cuda_cheap_math.inc"
#include "kernels/device/cuda_tma.inc"
#include "kernels/device/cuda_wgmma.inc"
#include "kernels/hopper_matmul/cuda_work.inc"
#include "kernels/hopper_matmul/cuda_producer.inc"
#include "kernels/hopper_matmul/cuda_results.inc"

// As the K of a term, it lets the task alone say where the steps end.
constexpr i32 fm_any_depth = 1 << 30;

// A step has `kParts` products of depth 16, which are fewer than four only if K is that short.
template <class E, class Tiling, class Work, int kParts, bool kIsAKMajor, bool kIsBKMajor, bool kUsesTma, int kPrefetchedSteps>
struct fm_hopper_matmul {
  typedef fm_pipeline<Tiling::kStages, Tiling::kSharers> Pipeline;
  typedef fm_tile_sums<Tiling> Tile;
  static constexpr bool kIsPingPong = Tiling::kIsPingPong;

  const Work work;
  const u32 first_tile = blockIdx.x / Tiling::kBlocks, clusters = gridDim.x / Tiling::kBlocks;
  const u32 memory = fm_shared_address(fm_matmul_memory), warp = fm_warp();

  // `terms(task, feed)` calls `feed(a, b, k, taps)` for each term. `biases(task)` gives an array with one for each weight.
  template <class Terms, class Biases, class Results>
  __device__ void run(Terms terms, Biases biases, const Results& results) const {
    Pipeline pipeline{memory + Tiling::kBarriersAt};
    if constexpr (kPrefetchedSteps > 0) {
      if (warp == 2 && fm_is_elected()) prefetch(terms);
    }
    pipeline.initialize(kUsesTma ? 1 : 128, kIsPingPong ? 4 : 8);
    fm_await_inputs();
    const u32 tiles = work.prepare();
    if (warp < 4) {
      asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
      if (!kUsesTma || (warp == 0 && fm_is_elected())) produce(pipeline, tiles, terms);
      sit_out();
    } else {
      asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
      consume(pipeline, tiles, warp / 4 - 1, biases, results);
      if (warp >= 8) sit_out();
    }
  }

  // Blocks that share K have one tile, whose consumers meet twice.
  FM_INLINE void sit_out() {
    if constexpr (Tiling::kSplits > 1) fm_meet_cluster<false>(), fm_meet_cluster<false>();
  }

  __device__ fm_task task_of(u32 tile) const {
    fm_task task = work.task(tile);
    if constexpr (Tiling::kSplits > 1) {
      task.first_step = Tiling::rank() * task.steps / Tiling::kSplits;
      task.steps = (Tiling::rank() + 1) * task.steps / Tiling::kSplits - task.first_step;
    }
    return task;
  }

  // Calls `use(a, b, cursor of a, cursor of b, tap, depth)` for each step of the task.
  template <class Terms, class Use>
  FM_INLINE void for_each_step(const fm_task& task, Terms terms, Use use) {
    i32 first = task.first_step, left = task.steps;
    terms(task, [&](const auto& a, const auto& b, i32 k, i32 taps) {
      const auto in_a = a.seek(task, task.row);
      const auto in_b = b.seek(task, task.column);
      const i32 of_tap = (k + fm_panel_side - 1) / fm_panel_side, count = max(min(of_tap * taps - first, left), 0);
      i32 tap = taps == 1 ? 0 : first / of_tap, depth = (first - tap * of_tap) * fm_panel_side;
      first = max(first - of_tap * taps, 0), left -= count;
#pragma unroll 1
      for (i32 step = 0; step < count; ++step) {
        use(a, b, in_a, in_b, tap, depth);
        depth += fm_panel_side;
        if (taps > 1 && depth >= k) depth = 0, ++tap;
      }
    });
  }

  // The weights seldom come from the kernel before, and can be on their way while it runs.
  template <class Terms>
  __device__ void prefetch(Terms terms) const {
    fm_task task = task_of(first_tile);
    task.steps = task.row == 0 ? min(task.steps, kPrefetchedSteps) : 0;
    for_each_step(task, terms, [](const auto&, const auto& b, auto, auto in_b, i32, i32 depth) { b.prefetch(in_b, depth); });
  }

  template <class Terms>
  __device__ void produce(Pipeline& pipeline, u32 tiles, Terms terms) const {
    for (u32 tile = first_tile; tile < tiles; tile += clusters) {
      for_each_step(task_of(tile), terms, [&](const auto& a, const auto& b, auto in_a, auto in_b, i32 tap, i32 depth) {
        const u32 stage = memory + pipeline.stage * Tiling::kStageBytes, barrier = pipeline.full(pipeline.stage);
        pipeline.wait_until_empty();
        if constexpr (kUsesTma) pipeline.expect(Tiling::kStageBytes);
        a.fill(stage, in_a, tap, depth, barrier);
        b.fill(stage + Tiling::kM * fm_line_bytes, in_b, tap, depth, barrier);
        if constexpr (!kUsesTma) pipeline.publish();
        pipeline.advance();
      });
    }
    pipeline.drain();
  }

  // The shuffle tells the compiler that a warp agrees on what it has read from the table of groups.
  FM_INLINE i32 agreed(i32 value) { return Work::kHasTable ? __shfl_sync(0xFFFFFFFF, value, 0) : value; }

  template <class Biases, class Results>
  __device__ void consume(Pipeline& pipeline, u32 tiles, u32 consumer, Biases biases, const Results& results) const {
    const u32 first_slice = kIsPingPong ? 0 : consumer * Tile::kSlices;
    for (u32 tile = first_tile + (kIsPingPong ? consumer * clusters : 0); tile < tiles; tile += (kIsPingPong ? 2 : 1) * clusters) {
      if (kIsPingPong && tile != first_tile) pipeline.skip(agreed(task_of(tile - clusters).steps));
      fm_task task = task_of(tile);
      const i32 steps = agreed(task.steps);
      const bool needs_one_slice = Work::kIsRagged && Tile::kSlices > 1 && agreed(task.m - task.row) <= fm_panel_side;
      task.row += first_slice * fm_panel_side + warp % 4 * 16;
      typename Tile::Sums sums;
      auto own_biases = biases(task);
      if (Tiling::kSplits > 1 && Tiling::rank() > 0) own_biases = {};
      Tile::template start<E>(sums, task, own_biases.at);
      typename Results::Early loaded = {};
      results.load_early(task, loaded);
      // Turns also keep a consumer from waiting for a phase so far ahead that an earlier one has its parity.
      if (kIsPingPong && tile != first_tile) asm volatile("bar.sync %0, 256;" ::"r"(1 + consumer) : "memory");
      const u32 turn = kIsPingPong && tile + clusters < tiles ? 2 - consumer : 0;
      if (needs_one_slice) multiply<1>(pipeline, sums, first_slice, steps, turn);
      else multiply<Tile::kSlices>(pipeline, sums, first_slice, steps, turn);
      results.finish(task, sums, loaded);
    }
  }

  // Unless `turn` is 0, it is the barrier at which the other consumer waits.
  template <int kSlices>
  __device__ void multiply(Pipeline& pipeline, typename Tile::Sums& sums, u32 first_slice, i32 steps, u32 turn) const {
    u32 previous = 0;
    i32 step = 0;
#pragma unroll 1
    do {
      const u32 stage = memory + pipeline.stage * Tiling::kStageBytes;
      pipeline.wait_until_full();
      fm_begin_wgmmas();
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
#pragma unroll
        for (int slice = 0; slice < kSlices; ++slice) {
          fm_wgmma<kIsAKMajor, kIsBKMajor>(E(), sums[slice], fm_describe<kIsAKMajor>(stage + (first_slice + slice) * fm_panel_bytes, part),
                                           fm_describe<kIsBKMajor>(stage + Tiling::kM * fm_line_bytes, part));
        }
      }
      fm_commit_wgmmas();
      fm_await_wgmmas<1>();
      if (step > 0) pipeline.release(previous);
      previous = pipeline.stage;
      pipeline.advance();
    } while (++step < steps);
    if (turn != 0) asm volatile("bar.arrive %0, 256;" ::"r"(turn) : "memory");
    fm_await_wgmmas<0>();
    pipeline.release(previous);
    Tile::pin(sums);
  }
};

template <int kWeights>
struct fm_biases { const u16* at[kWeights]; };
