// Attention for one query position and `kHeads` heads that share their keys. A team of threads takes each key, with
// eight features for each thread, and keeps its own softmax relative to the highest score that it has seen.
#include "kernels/attention/cuda_decode_parts.inc"

template <class E, class M, int kFeatures, int kHeads, int kSplits, int kThreads, int kKeys, bool kHasPadding, bool kIsAligned>
struct fm_decode_attention {
  typedef fm_decode_parts<E, M, kFeatures, kHeads, kSplits, kThreads> Parts;
  typedef typename E::Stored T;
  typedef typename Parts::Mask Mask;
  typedef typename Parts::Softmax Softmax;
  typedef typename Parts::Partial Partial;
  typedef fm_strided<const T> Input;
  static constexpr int kVectors = 8 / E::kLanes, kWarps = kThreads / 32;
  static constexpr int kTeam = kFeatures > 128 ? 32 : kFeatures > 64 ? 16 : kFeatures > 32 ? 8 : kFeatures > 16 ? 4 : kFeatures / 8;
  static constexpr int kTeams = kThreads / kTeam, kRound = kTeams * kKeys;

  struct Eight {
    fm_words vectors[kVectors];
    __device__ float operator[](int l) const { return E::lane(vectors[l / E::kLanes], l % E::kLanes); }
  };

  FM_INLINE Eight load(const T* address, bool is_wanted) {
    Eight eight = {};
#pragma unroll
    for (int n = 0; n < kVectors; ++n) {
      if (is_wanted) eight.vectors[n] = fm_load_words<kIsAligned>(address + n * E::kLanes);
    }
    return eight;
  }

  template <class Rows>
  FM_INLINE void run(Input queries, Input keys, Input values, Rows rows, Mask mask, fm_strided<T> out, i64 length, float scale) {
    const int feature = threadIdx.x % kTeam * 8, team = threadIdx.x / kTeam;
    const bool has_features = feature < kFeatures;
    // Splits take turns, so that they share the filled part of a cache evenly.
    const i64 start = blockIdx.x % kSplits * kRound;
#pragma unroll
    for (int n = 0; n < kKeys; ++n) {
      i64 key = start + n * kTeams + team;
      if (start > 0 || key >= length || !has_features || feature * sizeof(T) % 32 != 0) continue;
      fm_prefetch(keys.first + key * keys.stride + feature);
      fm_prefetch(values.first + key * values.stride + feature);
    }
    fm_await_inputs();

    Eight query[kHeads];
    Softmax softmax[kHeads];
    float sums[kHeads][8] = {};
#pragma unroll
    for (int head = 0; head < kHeads; ++head) query[head] = load(queries.first + head * queries.stride + feature, has_features);
    if (kHasPadding && length > kRound) length = Parts::filled_length(mask, length);
    const bool is_alone = kSplits == 1 || length <= kRound;
    if (is_alone && start > 0) return;

#pragma unroll 1
    for (i64 round = start; round < length; round += kSplits * kRound) {
      typename Mask::Item masks[kKeys];
      Eight key[kKeys], value[kKeys];
      i64 distances[kKeys];
#pragma unroll
      for (int n = 0; n < kKeys; ++n) distances[n] = rows.distance(min(round + n * kTeams + team, length - 1));
#pragma unroll
      for (int n = 0; n < kKeys; ++n) {
        const i64 position = round + n * kTeams + team;
        const bool is_there = position < length;
        masks[n] = mask.load(min(position, length - 1) * mask.items.stride);
        key[n] = load(keys.first + distances[n] * rows.of_keys + position * keys.stride + feature, is_there && has_features);
        value[n] = load(values.first + distances[n] * rows.of_values + position * values.stride + feature, is_there && has_features);
      }
      if (!__any_sync(0xFFFFFFFF, round + team < length)) continue;
#pragma unroll
      for (int head = 0; head < kHeads; ++head) {
        float scores[kKeys], top = softmax[head].top;
#pragma unroll
        for (int n = 0; n < kKeys; ++n) {
          float product = 0;
#pragma unroll
          for (int l = 0; l < 8; ++l) product = fmaf(query[head][l], key[n][l], product);
          const float bias = round + n * kTeams + team < length ? mask.widen(masks[n]) : fm_hidden_score();
          scores[n] = fmaf(fm_sum_lanes<1, kTeam>(product), scale, bias);
          top = fmaxf(top, scores[n]);
        }
        const float share = softmax[head].raise(top);
#pragma unroll
        for (int l = 0; l < 8; ++l) sums[head][l] *= share;
#pragma unroll
        for (int n = 0; n < kKeys; ++n) {
          const float weight = softmax[head].weigh(scores[n]);
#pragma unroll
          for (int l = 0; l < 8; ++l) sums[head][l] = fmaf(weight, value[n][l], sums[head][l]);
        }
      }
    }

    __shared__ Partial of_warps[kWarps][kHeads];
#pragma unroll
    for (int head = 0; head < kHeads; ++head) {
      Partial& partial = of_warps[threadIdx.x / 32][head];
      const float top = fm_across_lanes<kTeam, 32>(softmax[head].top, [](float x, float y) { return fmaxf(x, y); });
      const float share = softmax[head].raise(top);
      const float weight = fm_sum_lanes<kTeam, 32>(softmax[head].weight);
      if (threadIdx.x % 32 == 0) partial.top = top, partial.weight = weight;
#pragma unroll
      for (int l = 0; l < 8; ++l) {
        float sum = fm_sum_lanes<kTeam, 32>(sums[head][l] * share);
        if (threadIdx.x % 32 < kTeam && has_features) partial.features[feature + l] = sum;
      }
    }
    __syncthreads();
    Parts::finish(of_warps, [&](int head) { return out.first + head * out.stride; }, is_alone);
  }
};
