// What attention does to its scores, in either pass and with either kind of tensor-core instruction.
//
// A warp has sixteen lines of a step. A thread's score n is in its `line` if n / 2 is even, and otherwise eight lines further.
#include "kernels/device/cuda_cheap_math.inc"
#include "kernels/device/cuda_softmax.inc"
#include "kernels/flash_attention/cuda_tiles.inc"

constexpr float fm_log2_e = 1.44269504f;

// The nearest position that exists. Knowing that it is not negative lets the compiler subtract positions in 32 bits.
FM_INLINE i32 fm_existing(i32 position, i32 length) { return min((u32)position, (u32)length - 1) & 0x7FFFFFFF; }

// Which of a thread's scores a score function is called for.
struct fm_place {
  u32 line_group, first_group;  // Groups have sixteen lines, or sixteen places along them.
  int n;
  bool counts;  // Towards the gradients of captured tensors.

  // From a matrix that is stored as the threads hold their scores, so that eight calls share one load.
  template <class T>
  __device__ T read(const T* matrix, u32 line_groups, u32 groups) const {
    const u32 group = min(line_group, line_groups - 1) * groups + min(first_group + n / 8, groups - 1);
    return ((const fm_vector<T, 8, sizeof(T) == 1 ? 8 : 16>*)matrix)[group * 32 + threadIdx.x % 32].get(n % 8);
  }

  __device__ void add(const float* total, float term) const {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p red.global.add.f32 [%0], %1; }" ::"l"(total), "f"(term), "r"((u32)counts));
  }
};

// `score(scaled, batch, head, query, key, place)` is only asked about positions that exist.
// `derive(gradient, scaled, ...)` takes the gradient of a score to that of the scaled product.
template <class Score, class Derive>
struct fm_score_function {
  static constexpr bool kExists = true;
  Score score;
  Derive derive;
};
template <class Score, class Derive>
FM_INLINE fm_score_function<Score, Derive> fm_with_derivative(Score score, Derive derive) { return {score, derive}; }
struct fm_no_function { static constexpr bool kExists = false; };

// One bit for each of a thread's scores in one step.
struct fm_step_bits {
  bool is_full = true;
  u32 words[2] = {~0u, ~0u};

  __device__ bool has(int n) const { return words[n / 2 % 2] & 1u << (n / 4 * 2 + n % 2); }

  // Replaces the others by `fill`, or adds that.
  template <bool kAdds, int kCount>
  __device__ void apply(float (&scores)[kCount], float fill) const {
    if (is_full) return;
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      if (!has(n)) scores[n] = kAdds ? scores[n] + fill : fill;
    }
  }
};

// A thread's two queries in the forward pass. It has its own part of their weights.
struct fm_row_softmaxes {
  struct Exp { FM_INLINE float of(float x) { return fm_cheap_exp2(x * fm_log2_e); } };
  fm_softmax<Exp> rows[2];
};

template <bool kAdds, bool kDrops, bool kSplits, bool kGivesNan>
struct fm_scoring_options {
  static constexpr bool kAddsFill = kAdds, kHasDropout = kDrops, kHasSplitLse = kSplits, kGivesNanIfBlind = kGivesNan;
};

// A tile that is `fm_scored` gets the `exact` function, and any other the `plain` one. Sinks are read as a mask is.
template <bool kIsByKeys, class Options, class Words, class Exact, class Plain, class Sinks>
struct fm_scoring {
  typedef fm_row_softmaxes Softmax;

  // Without a score function, the scale joins the factor of the exponent.
  static constexpr bool kHasScore = Exact::kExists;

  // From here on, the logarithm of a sum of weights would be lost beside the highest score.
  static constexpr float kHugeScore = 1e3f;

  const fm_attention_sizes sizes;
  const float scale;  // Positive.
  const Words words;
  const Exact exact;
  const Plain plain;
  const Sinks sinks;
  const u32* const kept_words;  // Of dropout, for every tile of every head.
  const float kept_scale;
  float* const log_sum_exp;  // May be null in the forward pass.

  struct Step {
    fm_visit visit;
    i32 line;
    fm_step_bits shown, kept;

    __device__ i32 own(int n) const { return (kIsByKeys ? visit.key : visit.query) + line + n / 2 % 2 * 8; }
    __device__ i32 first() const { return kIsByKeys ? visit.query : visit.key; }
    __device__ i32 other(int n) const { return first() + fm_place_of_bit(threadIdx.x % 4, n / 4 * 2 + n % 2); }
  };

  // `line` counts from the start of the tile, and the step may be the tile's second half.
  __device__ Step step(const fm_visit& visit, i32 line) const {
    Step step{visit, line};
    const u32 shift = step.first() % fm_tile_side / 4;
    step.shown.is_full = visit.flags & fm_full;
    step.kept.is_full = !Options::kHasDropout;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (!step.shown.is_full) step.shown.words[half] = visit.flags & fm_partial ? words.template word<kIsByKeys>(sizes, visit, line + 8 * half) >> shift : 0;
      if constexpr (Options::kHasDropout)
        step.kept.words[half] = kept_words[sizes.tile_of_head(visit.batch, visit.head, visit.query, visit.key) * fm_tile_words + 4 * (line + 8 * half) + threadIdx.x % 4] >> shift;
    }
    return step;
  }

  __device__ i32 query_of(const Step& step, int n) const { return fm_existing(kIsByKeys ? step.other(n) : step.own(n), sizes.queries); }
  __device__ i64 row_of(const fm_visit& visit, i32 query) const { return ((i64)visit.batch * sizes.heads + visit.head) * sizes.queries + query; }
  __device__ float* tops() const { return log_sum_exp + (i64)sizes.batches * sizes.heads * sizes.queries; }

  template <class Function, class... Leading>
  __device__ float call(const Function& function, const Step& step, int n, Leading... leading) const {
    const bool counts = step.shown.has(n) && !(step.visit.flags & fm_visit::kIsSecondPart);
    return function(leading..., step.visit.batch, step.visit.head, query_of(step, n), fm_existing(kIsByKeys ? step.own(n) : step.other(n), sizes.keys),
                    fm_place{(u32)step.own(0) / 16, (u32)step.first() / 16, n, counts});
  }

  // Calls `use` with the step's score function, and says whether it has one.
  template <class Use>
  __device__ bool with_function(const Step& step, Use use) const {
    if constexpr (kHasScore) {
      if (step.visit.flags & fm_scored) return use(exact), true;
    }
    if constexpr (Plain::kExists) use(plain);
    return Plain::kExists;
  }

  __device__ Softmax start(const Step& step) const {
    Softmax softmax;
    if constexpr (Sinks::kExists) {
#pragma unroll
      for (int half = 0; half < 2; ++half)
        softmax.rows[half] = {(float)sinks.score(step.visit.batch, step.visit.head, query_of(step, 2 * half), 0), threadIdx.x % 4 == 0 ? 1.0f : 0.0f};
    }
    return softmax;
  }

  // Turns products into weights. Gives the factors by which the sums follow.
  template <int kCount>
  __device__ void weigh(float (&scores)[kCount], const Step& step, Softmax& softmax, float (&factors)[2]) const {
    const bool is_scored = with_function(step, [&](const auto& function) __attribute__((always_inline)) {
#pragma unroll
      for (int n = 0; n < kCount; ++n) scores[n] = call(function.score, step, n, scores[n] * scale);
    });
    const float unit = is_scored ? 1 : scale;
    step.shown.template apply<Options::kAddsFill>(scores, fm_hidden_score());
    float shifts[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float even = scores[2 * half], odd = scores[2 * half + 1];
#pragma unroll
      for (int n = 2 * half + 4; n < kCount; n += 4) even = fmaxf(even, scores[n]), odd = fmaxf(odd, scores[n + 1]);
      const float top = fm_across_lanes<1, 4>(fmaxf(fmaxf(even, odd) * unit, softmax.rows[half].top), [](float x, float y) { return fmaxf(x, y); });
      factors[half] = softmax.rows[half].raise(top);
      shifts[half] = top == fm_hidden_score() ? 0 : -top;
    }
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      // A bias can make the shift so large that its product with log2(e) overflows.
      const float shift = shifts[n / 2 % 2];
      scores[n] = kHasScore ? Softmax::Exp::of(fmaf(scores[n], unit, shift)) : fm_cheap_exp2(fmaf(scores[n], unit * fm_log2_e, shift * fm_log2_e));
      softmax.rows[n / 2 % 2].weight += scores[n];
    }
    step.kept.template apply<false>(scores, 0);
  }

  // Stores the log-sum-exp of a task's queries, and gives the factors that turn their sums into results.
  __device__ void finish(const Softmax& softmax, const fm_visit& visit, i32 line, float (&factors)[2]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float top = softmax.rows[half].top, total = fm_sum_lanes<1, 4>(softmax.rows[half].weight);
      const float weight = Options::kGivesNanIfBlind && total == 0 ? fm_float(0x7FC00000) : total;
      const i32 query = visit.query + line + 8 * half;
      factors[half] = weight == 0 ? 0 : __fdividef(kept_scale, weight);
      if (log_sum_exp == nullptr || threadIdx.x % 4 != 0 || query >= sizes.queries) continue;
      const bool is_huge = Options::kHasSplitLse && fabsf(top) > kHugeScore && weight != 0;
      log_sum_exp[row_of(visit, query)] = (is_huge ? 0 : top) + __logf(weight);
      if constexpr (Options::kHasSplitLse) tops()[row_of(visit, query)] = is_huge ? top : 0;
    }
  }

  // Turns the products into the weights, and the weights' gradients into those of the scaled products.
  // `statistic(0, n)` is the log-sum-exp, times log2(e) if there is no score function, and `statistic(1, n)` the weighted
  // mean of the weights' gradients. Those gradients are there after `await_gradients()`.
  template <int kCount, class Statistic, class Await>
  __device__ void differentiate(float (&scores)[kCount], float (&gradients)[kCount], const Step& step, Statistic statistic, Await await_gradients) const {
    auto exponent = [&](float score, int n) {
      if constexpr (Options::kHasSplitLse) score -= __ldca(tops() + row_of(step.visit, 0) + query_of(step, n));
      return (score - statistic(0, n)) * fm_log2_e;
    };
    auto centred = [&](int n) { return (!Options::kHasDropout ? gradients[n] : step.kept.has(n) ? gradients[n] * kept_scale : 0) - statistic(1, n); };
    if constexpr (kHasScore) await_gradients();
    const bool is_scored = with_function(step, [&](const auto& function) __attribute__((always_inline)) {
#pragma unroll
      for (int n = 0; n < kCount; ++n) {
        const float scaled = scores[n] * scale;
        scores[n] = fm_cheap_exp2(exponent(call(function.score, step, n, scaled), n));
        gradients[n] = call(function.derive, step, n, scores[n] * centred(n), scaled);
      }
    });
    if (is_scored) {
      step.shown.template apply<false>(scores, 0), step.shown.template apply<false>(gradients, 0);
    } else {
      step.shown.template apply<false>(scores, fm_hidden_score());
#pragma unroll
      for (int n = 0; n < kCount; ++n) scores[n] = fm_cheap_exp2(kHasScore ? exponent(scores[n] * scale, n) : fmaf(scores[n], scale * fm_log2_e, -statistic(0, n)));
      if constexpr (!kHasScore) await_gradients();
#pragma unroll
      for (int n = 0; n < kCount; ++n) gradients[n] = scores[n] * centred(n);
      // The weights of a blind query are NaN, but no gradient passes a score that was replaced.
      if constexpr (Options::kGivesNanIfBlind && !Options::kAddsFill) step.shown.template apply<false>(gradients, 0);
    }
    step.kept.template apply<false>(scores, 0);
  }
};

template <bool kIsByKeys, class Options, class Words, class Exact, class Plain, class Sinks>
FM_INLINE fm_scoring<kIsByKeys, Options, Words, Exact, Plain, Sinks> fm_make_scoring(const fm_attention_sizes& sizes, float scale, Words words, Exact exact, Plain plain,
                                                                                    Sinks sinks, const void* kept_words, float kept_scale, const float* log_sum_exp) {
  return {sizes, scale, words, exact, plain, sinks, (const u32*)kept_words, kept_scale, (float*)log_sum_exp};
}

template <class E, int kPairs>
FM_INLINE void fm_narrow(u32 (&pairs)[kPairs], const float (&sums)[2 * kPairs]) {
#pragma unroll
  for (int n = 0; n < kPairs; ++n) pairs[n] = fm_pair(E(), sums[2 * n], sums[2 * n + 1]);
}
