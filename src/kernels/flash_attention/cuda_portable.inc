// Attention and its gradients on `mma.sync` and `cp.async`, for any GPU from sm_80 on.
//
// A block of four warps takes half of a task: 64 lines, which stay in shared memory. Each step brings 64 positions of the
// other kind. In the backward pass the lines are keys, whose gradients stay in registers.
#include "kernels/device/cuda_async.inc"
#include "kernels/device/cuda_mma.inc"
#include "kernels/flash_attention/cuda_scores.inc"

extern __shared__ __align__(128) u8 fm_flash_memory[];

constexpr int fm_step_side = 64;

// 64 lines of `kWidth` elements in shared memory. The gap after each spreads a column over the banks.
template <int kWidth>
struct fm_lines {
  static constexpr int kPitch = 2 * kWidth + 16, kBytes = fm_step_side * kPitch;
  const int offset;

  __device__ u8* at(int line, int element) const { return fm_flash_memory + offset + line * kPitch + 2 * element; }

  // Starts copying positions of one head, with zeros beyond its edges.
  template <bool kIsAligned>
  __device__ void fill(const fm_heads<const u16, kIsAligned>& heads, i32 batch, i32 head, i32 first) const {
    const u16* source = heads.row(batch, head, first);
#pragma unroll
    for (int round = 0; round < kWidth / 16; ++round) {
      const int n = round * 128 + threadIdx.x, line = n / (kWidth / 8), feature = n % (kWidth / 8) * 8;
      const bool exists = first + line < heads.positions && feature < heads.features;
      if constexpr (kIsAligned) fm_copy_async<16>(at(line, feature), exists ? source + line * heads.stride + feature : heads.first, exists);
      else *(fm_words*)at(line, feature) = heads.load(batch, head, first + line, feature);
    }
  }

  // The four 8 x 8 blocks of a 16 x 16 one: down and then across, or the other way round.
  template <bool kGoesDown, bool kTransposes>
  __device__ fm_words block(int line, int element) const {
    const int lane = threadIdx.x % 32;
    return fm_load_blocks<kTransposes>(at(line + lane % 8 + (kGoesDown ? lane / 8 % 2 : lane / 16) * 8, element + (kGoesDown ? lane / 16 : lane / 8 % 2) * 8));
  }
};

// Adds a 16 x 16 block of a product to eight sums.
template <class E>
FM_INLINE void fm_add_block(float* sums, const u32* a, const fm_words& b) {
  const u32 low[2] = {a[0], a[2]}, high[2] = {a[1], a[3]};
  fm_mma(E(), *(float(*)[4])sums, low, high, b.at), fm_mma(E(), *(float(*)[4])(sums + 4), low, high, b.at + 2);
}

// The products of a warp's sixteen lines with each of the other lines.
template <class E, int kFeatures, int kWidth>
FM_INLINE void fm_multiply_lines(float (&products)[32], const fm_lines<kWidth>& own, const fm_lines<kWidth>& others) {
#pragma unroll
  for (int n = 0; n < 32; ++n) products[n] = 0;
#pragma unroll
  for (int feature = 0; feature < kFeatures; feature += 16) {
    const fm_words a = own.template block<true, false>(threadIdx.x / 32 * 16, feature);
#pragma unroll
    for (int group = 0; group < 4; ++group) fm_add_block<E>(products + 8 * group, a.at, others.template block<false, false>(16 * group, feature));
  }
}

// Adds the lines, from a feature on, weighted by a warp's 16 x 64 numbers.
template <class E, int kCount, int kWidth>
FM_INLINE void fm_add_weighted(float (&sums)[kCount], const u32 (&weights)[16], const fm_lines<kWidth>& lines, int feature) {
#pragma unroll
  for (int group = 0; group < 4; ++group) {
#pragma unroll
    for (int n = 0; n < kCount; n += 8) fm_add_block<E>(sums + n, weights + 4 * group, lines.template block<true, true>(16 * group, feature + 2 * n));
  }
}

// Stores a thread's two rows of sums, each times its factor. Neighbouring threads swap pairs, so that each has eight bytes.
template <class E, int kCount>
FM_INLINE void fm_store_sums(const float (&sums)[kCount], const float (&factors)[2], const fm_heads<u16>& heads, i32 batch, i32 head, i32 position, i32 feature) {
  const bool is_odd = threadIdx.x % 2;
  feature += is_odd * 8 + threadIdx.x % 4 / 2 * 4;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    u16* target = heads.row(batch, head, position + 8 * half) + feature;
#pragma unroll
    for (int n = 2 * half; n < kCount; n += 8) {
      auto pair = [&](int at) { return fm_pair(E(), sums[at] * factors[half], sums[at + 1] * factors[half]); };
      const u32 left = pair(n), right = pair(n + 4), got = __shfl_xor_sync(0xFFFFFFFF, is_odd ? left : right, 1);
      if (position + 8 * half < heads.positions && feature + n / 8 * 16 < heads.features)
        *(u64*)(target + n / 8 * 16) = is_odd ? got | (u64)right << 32 : left | (u64)got << 32;
    }
  }
}

// One block's way through the steps of its task. Its warps each find them for themselves.
template <bool kIsByKeys, int kParts, int kStages>
struct fm_half_task {
  typedef fm_tasks<kIsByKeys, kParts> Tasks;
  const Tasks tasks;
  const u32* const order;  // May be null.

  const i32 own_length = kIsByKeys ? tasks.sizes.keys : tasks.sizes.queries, length = kIsByKeys ? tasks.sizes.queries : tasks.sizes.keys;
  const u32 halves = own_length > fm_step_side ? 2 : 1;
  const typename Tasks::Task task = tasks.task(order != nullptr ? order[blockIdx.x / halves] : blockIdx.x / halves);
  const i32 first = task.own * fm_tile_side + blockIdx.x % halves * fm_step_side;
  const i32 line = blockIdx.x % halves * fm_step_side + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;  // The thread's, in the tile.

  typename Tasks::Sighting seen = {};
  u32 looked_at = 0, lanes = 0;

  __device__ bool is_empty() const { return first >= own_length; }
  __device__ fm_visit start() const { return tasks.visit_of(task, task.first_head, 0, 0); }

  // Moves on to the next step, if there is one.
  __device__ bool advance(fm_visit& visit, bool is_at_start = false) {
    i32& position = kIsByKeys ? visit.query : visit.key;
    if (!is_at_start && position % fm_tile_side == 0 && position + fm_step_side < length) return position += fm_step_side, true;
    for (; lanes == 0; looked_at += 32) {
      if (looked_at >= tasks.length() * tasks.group()) return false;
      lanes = tasks.look(task, looked_at, seen);
    }
    const auto found = seen.of_lane(__ffs(lanes) - 1);
    lanes &= lanes - 1;
    visit = tasks.visit_of(task, found.head, found.other, found.kind);
    return true;
  }

  // Calls `load(visit, stage)` and later `work(visit, stage)` for each step. Copies that have started are awaited too.
  template <class Load, class Work>
  __device__ void run(Load load, Work work) {
    fm_visit visit = start();
    bool has_step = advance(visit, true);
    if (has_step) load(visit, 0);
#pragma unroll 1
    for (int stage = 0; fm_await_copies(), __syncthreads(), has_step; stage = (stage + 1) % kStages) {
      const fm_visit current = visit;
      has_step = advance(visit);
      if (kStages > 1 && has_step) load(visit, (stage + 1) % kStages);
      work(current, stage);
      if (kStages == 1 && has_step) __syncthreads(), load(visit, 0);
    }
  }
};

// The widths are the features, padded to a multiple of 16 for each part.
template <class E, int kWidth, int kValueWidth, int kStages, class Operand, class Scoring>
FM_INLINE void fm_portable_forward(const fm_tasks<false>& tasks, const u32* order, const Operand& q, const Operand& k, const Operand& v, const Scoring& scoring,
                                   const fm_heads<u16>& result) {
  typedef fm_lines<kWidth> Keys;
  typedef fm_lines<kValueWidth> Values;
  fm_await_inputs();
  fm_half_task<false, 1, kStages> own{tasks, order};
  if (own.is_empty()) return;
  const fm_visit start = own.start();
  const Keys queries{0};
  auto keys = [](int stage) { return Keys{Keys::kBytes + stage * (Keys::kBytes + Values::kBytes)}; };
  auto values = [&](int stage) { return Values{keys(stage).offset + Keys::kBytes}; };
  queries.fill(q, start.batch, start.head, own.first);
  float sums[kValueWidth / 2] = {}, factors[2];
  fm_row_softmaxes softmax = scoring.start({start, own.line});
  own.run(
      [&](const fm_visit& visit, int stage) __attribute__((always_inline)) {
        keys(stage).fill(k, visit.batch, visit.head / tasks.sizes.group(), visit.key);
        values(stage).fill(v, visit.batch, visit.head / tasks.sizes.group(), visit.key);
      },
      [&](const fm_visit& visit, int stage) __attribute__((always_inline)) {
        const auto step = scoring.step(visit, own.line);
        float scores[32];
        u32 weights[16];
        fm_multiply_lines<E, kWidth>(scores, queries, keys(stage));
        scoring.weigh(scores, step, softmax, factors);
#pragma unroll
        for (int n = 0; n < kValueWidth / 2; ++n) sums[n] *= factors[n / 2 % 2];
        fm_narrow<E>(weights, scores);
        fm_add_weighted<E>(sums, weights, values(stage), 0);
      });
  scoring.finish(softmax, start, own.line, factors);
  fm_store_sums<E>(sums, factors, result, start.batch, start.head, start.query + own.line, 0);
}

// Where one block has all the keys, it stores the queries' gradients. Otherwise it adds to their sums, before scaling.
template <class E>
FM_INLINE void fm_give_query_sums(const float (&sums)[8], float scale, const fm_heads<u16>& gradient, const fm_visit& visit, i32 query, i32 feature) {
  fm_store_sums<E>(sums, {scale, scale}, gradient, visit.batch, visit.head, query, feature);
}
template <class E>
FM_INLINE void fm_give_query_sums(const float (&sums)[8], float, const fm_heads<float>& totals, const fm_visit& visit, i32 query, i32 feature) {
#pragma unroll
  for (int n = 0; n < 8; n += 2) {
    const i32 position = query + n / 2 % 2 * 8, place = feature + n / 4 * 8 + threadIdx.x % 4 * 2;
    if (position < totals.positions && place < totals.features) fm_add_two(totals.row(visit.batch, visit.head, position) + place, sums[n], sums[n + 1]);
  }
}

// `logs` and `means` are [batch, heads, queries]: the statistics of `fm_scoring::differentiate`.
template <class E, int kWidth, int kValueWidth, int kStages, int kParts, class Operand, class Scoring, class QueryGradient>
FM_INLINE void fm_portable_backward(const fm_tasks<true, kParts>& tasks, const u32* order, const Operand& q, const Operand& k, const Operand& v,
                                    const Operand& gradient, const Scoring& scoring, const float* logs, const float* means, const QueryGradient& query_gradient,
                                    const fm_heads<u16>& key_gradient, const fm_heads<u16>& value_gradient) {
  typedef fm_lines<kWidth> Keys;
  typedef fm_lines<kValueWidth> Values;
  typedef fm_lines<fm_step_side> Scores;
  constexpr int kPairBytes = Keys::kBytes + Values::kBytes, kStageBytes = kPairBytes + 2 * fm_step_side * sizeof(float);
  fm_await_inputs();
  fm_half_task<true, kParts, kStages> own{tasks, order};
  if (own.is_empty()) return;
  const i32 batch = own.task.batch, key_head = own.task.first_head / tasks.group(), warp = threadIdx.x / 32;
  const i32 feature = own.task.part * (kWidth / kParts), value_feature = own.task.part * (kValueWidth / kParts);
  const Keys keys{0};
  const Values values{Keys::kBytes};
  const Scores shared{kPairBytes};
  auto queries = [](int stage) { return Keys{kPairBytes + Scores::kBytes + stage * kStageBytes}; };
  auto cotangents = [&](int stage) { return Values{queries(stage).offset + Keys::kBytes}; };
  auto statistics = [&](int stage) { return (float*)(fm_flash_memory + queries(stage).offset + kPairBytes); };
  keys.fill(k, batch, key_head, own.first), values.fill(v, batch, key_head, own.first);
  float key_sums[kWidth / kParts / 2] = {}, value_sums[kValueWidth / kParts / 2] = {};
  own.run(
      [&](const fm_visit& visit, int stage) __attribute__((always_inline)) {
        queries(stage).fill(q, batch, visit.head, visit.query), cotangents(stage).fill(gradient, batch, visit.head, visit.query);
        const i32 query = visit.query + threadIdx.x % fm_step_side;
        const float* source = (threadIdx.x < fm_step_side ? logs : means) + scoring.row_of(visit, fm_existing(query, tasks.sizes.queries));
        fm_copy_async<4>(statistics(stage) + threadIdx.x, source, query < tasks.sizes.queries);
      },
      [&](const fm_visit& visit, int stage) __attribute__((always_inline)) {
        const auto step = scoring.step(visit, own.line);
        float scores[32], gradients[32];
        u32 pairs[16];
        fm_multiply_lines<E, kWidth>(scores, keys, queries(stage));
        fm_multiply_lines<E, kValueWidth>(gradients, values, cotangents(stage));
        const auto* own_statistics = (const fm_vector<float, 2, 8>*)statistics(stage) + threadIdx.x % 4;
        auto statistic = [&](int which, int n) { return own_statistics[which * fm_step_side / 2 + n / 4 * 4].get(n % 2); };
        scoring.differentiate(scores, gradients, step, statistic, [] {});
        fm_narrow<E>(pairs, scores);
        fm_add_weighted<E>(value_sums, pairs, cotangents(stage), value_feature);
        fm_narrow<E>(pairs, gradients);
#pragma unroll
        for (int n = 0; n < 16; ++n) *(u32*)shared.at(own.line % fm_step_side + n % 2 * 8, n / 2 * 8 + threadIdx.x % 4 * 2) = pairs[n];
        fm_add_weighted<E>(key_sums, pairs, queries(stage), feature);
        __syncthreads();

        // Each warp now takes sixteen of the queries.
#pragma unroll
        for (int group = 0; group < 4; ++group) {
          const fm_words block = shared.block<false, true>(16 * group, 16 * warp);
#pragma unroll
          for (int n = 0; n < 4; ++n) pairs[4 * group + n] = block.at[n];
        }
#pragma unroll
        for (int next = 0; next < kWidth / kParts; next += 16) {
          float sums[8] = {};
          fm_add_weighted<E>(sums, pairs, keys, feature + next);
          fm_give_query_sums<E>(sums, scoring.scale, query_gradient, visit, visit.query + own.line % fm_step_side, feature + next);
        }
      });
  const i32 key = own.start().key + own.line;
  fm_store_sums<E>(key_sums, {scoring.scale, scoring.scale}, key_gradient, batch, key_head, key, feature);
  fm_store_sums<E>(value_sums, {scoring.kept_scale, scoring.kept_scale}, value_gradient, batch, key_head, key, value_feature);
}
