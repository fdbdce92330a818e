// Attention on Hopper. In each step a consumer starts the scores of one tile and the weighted values of the tile before,
// and works out the softmax while those are multiplied. The steps run on from task to task without a pause.
#include "kernels/flash_attention/cuda_steps.inc"

template <class E, int kFeatures, int kValueFeatures>
struct fm_flash_forward {
  static constexpr int kPanels = (kFeatures + 63) / 64, kValuePanels = (kValueFeatures + 63) / 64;
  static constexpr int kWidest = kPanels > kValuePanels ? kPanels : kValuePanels;
  static constexpr int kKeys = kWidest > 2 ? 64 : 128, kQueryStages = kWidest > 2 ? 1 : 4 - kWidest, kStages = kWidest == 1 ? 4 : 2;

  // Then the consumers take turns, so that the exponentials of one run beside the products of the other.
  static constexpr bool kIsPingPong = kWidest > 1;

  static constexpr int kQueryBytes = kPanels * fm_tile_side * fm_line_bytes;
  static constexpr int kKeyBytes = kPanels * kKeys * fm_line_bytes, kValueBytes = kValuePanels * kKeys * fm_line_bytes;
  static constexpr int kKeysAt = kQueryStages * kQueryBytes, kValuesAt = kKeysAt + kStages * kKeyBytes;
  static constexpr int kStagingAt = kValuesAt + kStages * kValueBytes, kVisitsAt = kStagingAt + 8 * fm_warp_bytes;
  static constexpr int kQueueAt = kVisitsAt + kStages * sizeof(fm_visit), kBarriersAt = kQueueAt + fm_visit_queue::kBytes;
  static constexpr int kBytes = kBarriersAt + 16 * (kQueryStages + 2 * kStages);

  typedef float Sums[kValuePanels * 32];
  typedef float Scores[kKeys / 2];

  const fm_tasks<false> tasks;
  const fm_heads<u16> result;

  const u32 memory = fm_shared_address(fm_flash_memory), warp = fm_warp();
  fm_visit_queue queue{(fm_visit*)(fm_flash_memory + kQueueAt)};
  fm_pipeline<kQueryStages, 1> queries{memory + kBarriersAt};
  fm_pipeline<kStages, 1> keys{queries.barriers + queries.kBytes}, values{keys.barriers + keys.kBytes};

  __device__ fm_visit& visit_of_stage() const { return ((fm_visit*)(fm_flash_memory + kVisitsAt))[keys.stage]; }

  template <class Operand, class Scoring>
  __device__ void run(const Operand& q, const Operand& k, const Operand& v, const u32* order, const Scoring& scoring) {
    if constexpr (sizeof(Operand) == sizeof(fm_tensor_map)) {
      if (threadIdx.x == 32) fm_prefetch_map(q), fm_prefetch_map(k), fm_prefetch_map(v);
    }
    queue.pipeline.initialize(1, 1), queries.initialize(1, 8), keys.initialize(1, 256), values.initialize(1, 8);
    fm_await_inputs();
    if (warp < 4) {
      asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
      if (warp == 0 && fm_is_elected()) produce(q, k, v);
      if (warp == 1) queue.fill(tasks, order);
    } else {
      asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
      consume(warp / 4 - 1, scoring);
    }
  }

  template <class Operand>
  __device__ void produce(const Operand& q, const Operand& k, const Operand& v) {
    queue.drain<kKeys>(tasks, [&](const fm_visit& visit, bool is_first) {
      const i32 key_head = visit.head / tasks.sizes.group();
      keys.wait_until_empty();
      visit_of_stage() = visit;
      keys.expect(kKeyBytes);
      fm_copy_positions<kPanels, kKeys>(memory + kKeysAt + keys.stage * kKeyBytes, k, visit.batch, key_head, visit.key, keys.full(keys.stage));
      keys.advance();
      if (is_first) {
        queries.wait_until_empty();
        queries.expect(kQueryBytes);
        fm_copy_positions<kPanels, fm_tile_side>(memory + queries.stage * kQueryBytes, q, visit.batch, visit.head, visit.query, queries.full(queries.stage));
        queries.advance();
      }
      values.wait_until_empty();
      values.expect(kValueBytes);
      fm_copy_positions<kValuePanels, kKeys>(memory + kValuesAt + values.stage * kValueBytes, v, visit.batch, key_head, visit.key, values.full(values.stage));
      values.advance();
    });
  }

  template <class Scoring>
  __device__ void consume(u32 consumer, const Scoring& scoring) {
    Sums sums = {};
    u32 weights[kKeys / 4] = {};
    fm_row_softmaxes softmax;
    fm_visit previous = {};
    bool is_first = true, was_first = true, has_previous = false;
    auto start_sums = [&] {
      fm_begin_wgmmas();
      fm_start_product<E>(sums, weights, memory + kValuesAt + values.stage * kValueBytes, !was_first);
    };
    auto pass_turn = [&] { asm volatile("bar.arrive %0, 256;" ::"r"(2 - consumer) : "memory"); };
    if (kIsPingPong && consumer == 1) pass_turn();
#pragma unroll 1
    for (u32 tasks_left = tasks.rounds(); tasks_left > 0;) {
      if (is_first) queries.wait_until_full();
      keys.wait_until_full();
      fm_visit visit = visit_of_stage();
      Scores scores;
      if (kIsPingPong) asm volatile("bar.sync %0, 256;" ::"r"(1 + consumer) : "memory");
      fm_start_product<E, kFeatures, true, fm_tile_side, kKeys>(scores, memory + queries.stage * kQueryBytes + consumer * fm_panel_bytes,
                                                                memory + kKeysAt + keys.stage * kKeyBytes);
      visit.flags = __shfl_sync(0xFFFFFFFF, visit.flags, 0);
      const auto step = scoring.step(visit, fm_own_line());
      // A branch around wgmma would serialise it. So the very first step multiplies what it finds, and drops the result.
      if (has_previous) values.wait_until_full();
      start_sums();
      if (kIsPingPong) pass_turn();
      fm_await_wgmmas<1>();
      fm_pin(scores);
      const bool is_last = visit.flags & fm_visit::kIsLast;
      fm_arrive(keys.empty(keys.stage)), keys.advance();  // Every thread has read the visit, so each says so.
      if (is_last) queries.release(queries.stage), queries.advance(), --tasks_left;

      const fm_row_softmaxes earlier = softmax;
      if (is_first) softmax = scoring.start(step);
      float factors[2];
      scoring.weigh(scores, step, softmax, factors);
      fm_pin(scores);

      // This wait has long ended. Its branch keeps ptxas from moving the next one ahead of the exponentials.
      if (has_previous) values.wait_until_full();
      fm_await_wgmmas<0>();
      fm_pin(sums), fm_pin(weights);
      if (has_previous) values.release(values.stage), values.advance();
      if (has_previous && is_first) finish(sums, scoring, earlier, previous);
#pragma unroll
      for (int n = 0; n < kValuePanels * 32; ++n) sums[n] *= factors[n / 2 % 2];
      fm_narrow<E>(weights, scores);
      fm_pin(sums), fm_pin(weights);
      previous = visit, has_previous = true, was_first = is_first, is_first = is_last;
    }
    values.wait_until_full();
    start_sums();
    fm_await_wgmmas<0>();
    fm_pin(sums);
    finish(sums, scoring, softmax, previous);
  }

  template <class Scoring>
  __device__ void finish(const Sums& sums, const Scoring& scoring, const fm_row_softmaxes& softmax, const fm_visit& visit) const {
    float factors[2];
    scoring.finish(softmax, visit, fm_own_line(), factors);
    fm_store_rows<E>(sums, factors[0], factors[1], fm_flash_memory + kStagingAt + (warp - 4) * fm_warp_bytes, result, visit.batch, visit.head,
                     visit.query + (warp - 4) * 16, 0);
  }
};
