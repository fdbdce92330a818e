// The gradients of attention on Hopper, in three kernels: `prepare`, `run` and `finish`.
//
// A task holds 128 keys, whose gradients stay in registers, and steps through the queries that see them. The scores are
// transposed, so that each consumer has 64 of the keys. The queries' gradients need the score gradients of both
// consumers, and are multiplied one step late so that neither waits for the other. They are added up in global memory,
// as pieces of floats in the order of the threads that hold them.
#include "kernels/flash_attention/cuda_steps.inc"

// What the three kernels agree on. Heads are padded to one, two or four panels.
template <class E, int kPanels>
struct fm_flash_gradients {
  static constexpr int kQueries = kPanels == 1 ? 128 : 64;  // Of a step.
  static constexpr int kParts = kPanels == 4 ? 2 : 1, kWarpSums = 16 * fm_panel_side, kPieceSums = 8 * kWarpSums;

  // Where a step keeps the statistics of a query, so that a thread reads four of its own at once.
  FM_INLINE int slot(int query) { return query / 16 * 16 + query % 8 / 2 * 4 + query / 8 % 2 * 2 + query % 2; }

  // A block of 256 threads clears the sums of a tile of queries. For each step it stores their log-sum-exp times `unit`,
  // and then the weighted mean of their weights' gradients. `log_sum_exp_gradient` may be null.
  template <class Result, class Gradient>
  FM_INLINE void prepare(const fm_attention_sizes& sizes, const Result& result, const Gradient& gradient, const float* log_sum_exp,
                         const float* log_sum_exp_gradient, float unit, float* statistics, float* sums, u8* nonfinite) {
    constexpr int kLanes = 8 * kPanels, kRows = 256 / kLanes;
    const u32 slice = blockIdx.x / sizes.query_tiles(), batch = slice / sizes.heads, head = slice % sizes.heads;
    const i32 first = blockIdx.x % sizes.query_tiles() * fm_tile_side, feature = threadIdx.x % kLanes * 8;
    fm_await_inputs();
    bool is_nonfinite = false;
#pragma unroll 1
    for (int piece = 0; piece < kPanels; ++piece) {
      fm_words results[4], gradients[4];
      float logs[4], means[4];
      auto line_of = [&](int n) -> i32 { return (4 * piece + n) * kRows + threadIdx.x / kLanes; };
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        const i32 query = first + line_of(n);
        results[n] = result.load(batch, head, query, feature), gradients[n] = gradient.load(batch, head, query, feature);
        logs[n] = query < sizes.queries ? log_sum_exp[(i64)slice * sizes.queries + query] : fm_hidden_score();
        means[n] = query < sizes.queries && log_sum_exp_gradient != nullptr ? -log_sum_exp_gradient[(i64)slice * sizes.queries + query] : 0;
      }
#pragma unroll
      for (int n = 0; n < kPieceSums / 4; n += 256) ((fm_words*)(sums + ((i64)blockIdx.x * kPanels + piece) * kPieceSums))[n + threadIdx.x] = {};
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        float dot = 0;
#pragma unroll
        for (int l = 0; l < 8; ++l) dot = fmaf(E::lane(results[n], l), E::lane(gradients[n], l), dot);
        dot = fm_sum_lanes<1, kLanes>(dot);
        is_nonfinite |= dot * 0 != 0;
        if (feature != 0) continue;
        // A query that sees no key, or does not exist, gets weights of 0 from an infinite sum.
        const bool is_blind = logs[n] == fm_hidden_score();
        float* own = statistics + ((i64)blockIdx.x * fm_tile_side + line_of(n) / kQueries * kQueries) * 2 + slot(line_of(n) % kQueries);
        own[0] = is_blind ? -logs[n] : logs[n] * unit;
        own[kQueries] = is_blind ? dot : dot + means[n];
      }
    }
    is_nonfinite = __syncthreads_or(is_nonfinite);
    if (threadIdx.x == 0) nonfinite[blockIdx.x] = is_nonfinite;
  }

  // A block of 256 threads turns one piece of sums into the gradients of its queries.
  FM_INLINE void finish(const fm_attention_sizes& sizes, const float* sums, float scale, const fm_heads<u16>& gradient) {
    __shared__ __align__(1024) u8 staging[8][fm_warp_bytes];
    const u32 pieces = sizes.query_tiles() * kPanels, slice = blockIdx.x / pieces, piece = blockIdx.x % pieces, warp = threadIdx.x / 32;
    const i32 query = piece / kParts * kQueries + warp * 16 % kQueries, feature = (piece % kParts * 2 + warp * 16 / kQueries) * fm_panel_side;
    const fm_words* source = (const fm_words*)(sums + (i64)blockIdx.x * kPieceSums + warp * kWarpSums) + threadIdx.x % 32;
    fm_await_inputs();
    float own[32];
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      const fm_words four = source[32 * n];
#pragma unroll
      for (int l = 0; l < 4; ++l) own[4 * n + l] = fm_float(four.at[l]);
    }
    fm_store_rows<E>(own, scale, scale, staging[warp], gradient, slice / sizes.heads, slice % sizes.heads, query, feature);
  }
};

template <class E, int kPanels, int kFeatures, int kValueFeatures>
struct fm_flash_backward {
  typedef fm_flash_gradients<E, kPanels> Layout;
  static constexpr int kQueries = Layout::kQueries, kParts = Layout::kParts, kOwnPanels = kPanels / kParts;
  static constexpr int kKeyStages = kPanels == 1 ? 2 : 1, kStages = kPanels == 1 ? 2 : kPanels == 2 ? 3 : 1;

  // Where shared memory has room, the queries' sums pass through it and TMA adds them.
  static constexpr int kStagingBytes = kParts == 1 ? Layout::kWarpSums * 4 : 0;

  static constexpr int kTallPanelBytes = fm_tile_side * fm_line_bytes;
  static constexpr int kKeyBytes = kPanels * kTallPanelBytes, kQueryBytes = kPanels * kQueries * fm_line_bytes;
  static constexpr int kScoreBytes = kQueries / 64 * kTallPanelBytes, kStatisticsBytes = 2 * kQueries * 4;
  static constexpr int kQueriesAt = kKeyStages * 2 * kKeyBytes, kScoresAt = kQueriesAt + kStages * 2 * kQueryBytes;
  static constexpr int kStagingAt = kScoresAt + 2 * kScoreBytes, kStatisticsAt = kStagingAt + 8 * kStagingBytes;
  static constexpr int kVisitsAt = kStatisticsAt + kStages * kStatisticsBytes, kQueueAt = kVisitsAt + kStages * sizeof(fm_visit);
  static constexpr int kBarriersAt = kQueueAt + fm_visit_queue::kBytes, kBytes = kBarriersAt + 16 * (kKeyStages + kStages + 2);

  typedef float Scores[kQueries / 2];

  const fm_tasks<true, kParts> tasks;
  const float* const statistics;
  float* const query_sums;
  const fm_heads<u16> key_gradient, value_gradient;

  const u32 memory = fm_shared_address(fm_flash_memory), warp = fm_warp();
  fm_visit_queue queue{(fm_visit*)(fm_flash_memory + kQueueAt)};

  // Values travel with the keys, and the result's gradient and the statistics with the queries.
  fm_pipeline<kKeyStages, 1> keys{memory + kBarriersAt};
  fm_pipeline<kStages, 1> queries{keys.barriers + keys.kBytes};

  // The consumers both fill and empty the ring of score gradients.
  fm_pipeline<2, 1> written{queries.barriers + queries.kBytes}, read{written.barriers};

  __device__ fm_visit& visit_of_stage() const { return ((fm_visit*)(fm_flash_memory + kVisitsAt))[queries.stage]; }
  __device__ u32 step_of(const fm_visit& visit) const {
    return (visit.batch * tasks.sizes.heads + visit.head) * tasks.length() * (fm_tile_side / kQueries) + (u32)visit.query / kQueries;
  }

  template <class Operand, class Scoring>
  __device__ void run(const Operand& q, const Operand& k, const Operand& v, const Operand& gradient, const u32* order, const Scoring& scoring) {
    if constexpr (sizeof(Operand) == sizeof(fm_tensor_map)) {
      if (threadIdx.x == 32) fm_prefetch_map(q), fm_prefetch_map(k), fm_prefetch_map(v), fm_prefetch_map(gradient);
    }
    queue.pipeline.initialize(1, 1), keys.initialize(1, 8), queries.initialize(1, 256), written.initialize(8, 8);
    fm_await_inputs();
    if (warp < 4) {
      asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
      if (warp == 0 && fm_is_elected()) produce(q, k, v, gradient);
      if (warp == 1) queue.fill(tasks, order);
    } else {
      asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
      consume(warp / 4 - 1, scoring);
    }
  }

  template <class Operand>
  __device__ void produce(const Operand& q, const Operand& k, const Operand& v, const Operand& gradient) {
    queue.drain<kQueries>(tasks, [&](const fm_visit& visit, bool is_first) {
      const u32 stage = memory + kQueriesAt + queries.stage * 2 * kQueryBytes, barrier = queries.full(queries.stage);
      queries.wait_until_empty();
      visit_of_stage() = visit;
      queries.expect(2 * kQueryBytes + kStatisticsBytes);
      fm_copy_positions<kPanels, kQueries>(stage, q, visit.batch, visit.head, visit.query, barrier);
      fm_copy_positions<kPanels, kQueries>(stage + kQueryBytes, gradient, visit.batch, visit.head, visit.query, barrier);
      fm_copy_bytes(memory + kStatisticsAt + queries.stage * kStatisticsBytes, statistics + (u64)step_of(visit) * 2 * kQueries, kStatisticsBytes, barrier);
      queries.advance();
      if (!is_first) return;
      const u32 own = memory + keys.stage * 2 * kKeyBytes, key_head = visit.head / tasks.group();
      keys.wait_until_empty();
      keys.expect(2 * kKeyBytes);
      fm_copy_positions<kPanels, fm_tile_side>(own, k, visit.batch, key_head, visit.key, keys.full(keys.stage));
      fm_copy_positions<kPanels, fm_tile_side>(own + kKeyBytes, v, visit.batch, key_head, visit.key, keys.full(keys.stage));
      keys.advance();
    });
  }

  template <class Scoring>
  __device__ void consume(u32 consumer, const Scoring& scoring) {
    float key_sums[kOwnPanels * 32] = {}, value_sums[kOwnPanels * 32] = {};
#pragma unroll 1
    for (u32 tasks_left = tasks.rounds(); tasks_left > 0; --tasks_left) {
      const u32 own_keys = memory + keys.stage * 2 * kKeyBytes + consumer * fm_panel_bytes;
      fm_visit visit;
      u32 part, previous_piece = 0;
      bool has_previous = false;
      keys.wait_until_full();
#pragma unroll 1
      do {
        const u32 stage = memory + kQueriesAt + queries.stage * 2 * kQueryBytes;
        Scores scores, gradients;
        queries.wait_until_full();
        visit = visit_of_stage();
        fm_start_product<E, kFeatures, true, fm_tile_side, kQueries>(scores, own_keys, stage);
        visit.flags = __shfl_sync(0xFFFFFFFF, visit.flags, 0);
        part = kParts > 1 && visit.flags & fm_visit::kIsSecondPart;
        const auto step = scoring.step(visit, fm_own_line());
        fm_start_product<E, kValueFeatures, true, fm_tile_side, kQueries>(gradients, own_keys + kKeyBytes, stage + kQueryBytes);
        differentiate(scores, gradients, scoring, step);
        u32 weights[kQueries / 4], score_gradients[kQueries / 4];
        fm_narrow<E>(weights, scores), fm_narrow<E>(score_gradients, gradients);
        fm_pin(weights), fm_pin(score_gradients);
        share(score_gradients);

        // A branch around wgmma would serialise it. So a task's first step multiplies what it finds, and drops the result.
        float sums[32];
        if (has_previous) read.wait_until_full();
        start_query_sums(sums, consumer, part);
        fm_start_product<E>(value_sums, weights, stage + kQueryBytes + part * kQueryBytes / 2, has_previous);
        fm_start_product<E>(key_sums, score_gradients, stage + part * kQueryBytes / 2, has_previous);
        fm_await_wgmmas<2>();
        fm_pin(sums);
        if (has_previous) read.release(read.stage), read.advance(), add_query_sums(sums, previous_piece);
        fm_await_wgmmas<0>();
        fm_pin(key_sums), fm_pin(value_sums), fm_pin(weights), fm_pin(score_gradients);
        fm_arrive(queries.empty(queries.stage)), queries.advance();  // Every thread has read the visit, so each says so.
        previous_piece = step_of(visit) * kParts + part, has_previous = true;
      } while (!(visit.flags & fm_visit::kIsLast));

      float sums[32];
      read.wait_until_full();
      start_query_sums(sums, consumer, part);
      fm_await_wgmmas<0>();
      fm_pin(sums);
      read.release(read.stage), read.advance();
      keys.release(keys.stage), keys.advance();
      const i32 key_head = visit.head / tasks.group(), key = visit.key + (warp - 4) * 16, feature = part * kOwnPanels * fm_panel_side;
      u8* staging = await_staging();
      fm_store_rows<E>(key_sums, scoring.scale, scoring.scale, staging, key_gradient, visit.batch, key_head, key, feature);
      fm_store_rows<E>(value_sums, scoring.kept_scale, scoring.kept_scale, staging, value_gradient, visit.batch, key_head, key, feature);
      add_query_sums(sums, previous_piece);
    }
    fm_await_sources();
  }

  // Waits for the two products, and turns them into the weights and the gradients of the scaled products.
  template <class Scoring, class Step>
  __device__ void differentiate(Scores& scores, Scores& gradients, const Scoring& scoring, const Step& step) const {
    const fm_words* own = (const fm_words*)(fm_flash_memory + kStatisticsAt + queries.stage * kStatisticsBytes) + threadIdx.x % 4;
    auto statistic = [&](int which, int n) {
      const fm_words four = own[which * kQueries / 4 + n / 8 * 4];
      return fm_float(four.at[n / 4 % 2 * 2 + n % 2]);
    };
    fm_await_wgmmas<1>();
    fm_pin(scores);
    scoring.differentiate(scores, gradients, step, statistic, [&]() __attribute__((always_inline)) {
      fm_pin(scores);
      // This wait has long ended. Its branch keeps ptxas from moving the next one ahead of the exponentials.
      if constexpr (!Scoring::kHasScore) queries.wait_until_full();
      fm_await_wgmmas<0>();
      fm_pin(gradients);
    });
  }

  __device__ u32 own_score_lines() const { return kScoresAt + written.stage * kScoreBytes + (warp - 4) * fm_warp_bytes; }

  __device__ void share(const u32 (&score_gradients)[kQueries / 4]) {
    written.wait_until_empty();
#pragma unroll
    for (int panel = 0; panel < kQueries / 64; ++panel) fm_store_pairs(memory + own_score_lines() + panel * kTallPanelBytes, score_gradients + 16 * panel);
    fm_fence_stores();
    __syncwarp();
    if (threadIdx.x % 32 == 0) fm_arrive(written.full(written.stage));
    written.advance();
  }

  // Each consumer takes half of the queries, or else one panel of features.
  __device__ void start_query_sums(float (&sums)[32], u32 consumer, u32 part) const {
    const u32 score_panel = kPanels == 1 ? consumer : 0, key_panel = kPanels == 1 ? 0 : 2 * part + consumer;
    fm_start_product<E, fm_tile_side, false, fm_tile_side, fm_tile_side>(sums, memory + kScoresAt + read.stage * kScoreBytes + score_panel * kTallPanelBytes,
                                                                        memory + keys.stage * 2 * kKeyBytes + key_panel * kTallPanelBytes);
  }

  // Shared memory that only this warp uses for now.
  __device__ u8* await_staging() const {
    if constexpr (kStagingBytes == 0) return written.wait_until_empty(), fm_flash_memory + own_score_lines();
    fm_await_sources();
    __syncwarp();
    return fm_flash_memory + kStagingAt + (warp - 4) * kStagingBytes;
  }

  __device__ void add_query_sums(const float (&sums)[32], u32 piece) const {
    float* target = query_sums + (u64)piece * Layout::kPieceSums + (warp - 4) * Layout::kWarpSums;
    if constexpr (kStagingBytes == 0) {
#pragma unroll
      for (int n = 0; n < 32; n += 4) {
        asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};"
                     ::"l"(target + 32 * n + threadIdx.x % 32 * 4), "f"(sums[n]), "f"(sums[n + 1]), "f"(sums[n + 2]), "f"(sums[n + 3]) : "memory");
      }
    } else {
      float4* staging = (float4*)await_staging();
#pragma unroll
      for (int n = 0; n < 32; n += 4) staging[8 * n + threadIdx.x % 32] = {sums[n], sums[n + 1], sums[n + 2], sums[n + 3]};
      fm_fence_stores();
      __syncwarp();
      if (fm_is_elected()) fm_add_floats(target, fm_shared_address(staging), kStagingBytes);
    }
  }
};
