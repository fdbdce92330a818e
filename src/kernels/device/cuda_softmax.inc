// Online softmax: scores arrive a few at a time, and are weighed against the highest so far.

FM_INLINE float fm_hidden_score() { return fm_float(0xFF800000); }

struct fm_exact_exp { FM_INLINE float of(float x) { return expf(x); } };
struct fm_fast_exp { FM_INLINE float of(float x) { return __expf(x); } };

// What some of a query's keys add up to, for one feature of their values. The weights are exp(score - top).
struct fm_weighted_sum {
  float top, weight, sum;

  // A query that sees no key gives zero, or NaN if a value that it weighed with zero was not finite.
  __device__ float divisor() const { return weight == 0 ? 1 : weight; }
};

// The state of one query.
template <class Exp>
struct fm_softmax {
  float top = fm_hidden_score(), weight = 0;

  __device__ float relative(float score) const { return Exp::of(score - (top == fm_hidden_score() ? 0 : top)); }

  // Moves to a top that is no lower. Gives the factor by which sums of weighted values must follow.
  __device__ float raise(float new_top) {
    const float old_top = top;
    top = new_top;
    const float factor = relative(old_top);
    weight *= factor;
    return factor;
  }

  // Counts a score that is at most the top, and gives its weight.
  __device__ float weigh(float score) {
    const float own = relative(score);
    weight += own;
    return own;
  }

  // Joins the sums that `read(0)`, `read(1)`, ... give for separate sets of keys.
  template <int kParts, class Read>
  FM_INLINE fm_weighted_sum merge(Read read) {
    fm_weighted_sum parts[kParts];
    fm_softmax whole;
    float sum = 0;
#pragma unroll
    for (int n = 0; n < kParts; ++n) whole.top = fmaxf(whole.top, (parts[n] = read(n)).top);
#pragma unroll
    for (int n = 0; n < kParts; ++n) {
      const float factor = whole.relative(parts[n].top);
      whole.weight = fmaf(factor, parts[n].weight, whole.weight);
      sum = fmaf(factor, parts[n].sum, sum);
    }
    return {whole.top, whole.weight, sum};
  }
};
