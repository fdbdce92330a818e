// Attention for one query position and `kHeads` heads that share their keys. A team of threads takes each key, with
// eight features for each thread, and keeps its own softmax relative to the highest score that it has seen.
#include "kernels/attention/cuda_bias.inc"
#include "kernels/device/cuda_softmax.inc"

template <class E> struct fm_exp_for : fm_fast_exp {};
template <> struct fm_exp_for<fm_f32> : fm_exact_exp {};

// Where in the batch a position's key and value are, as a distance from the query's own place.
struct fm_own_row {
  static constexpr i64 of_keys = 0, of_values = 0;
  __device__ i64 distance(i64) const { return 0; }
};
struct fm_gathered_rows {
  fm_strided<const i64> rows;
  i64 own, of_keys, of_values;  // The last two are strides.
  __device__ i64 distance(i64 position) const { return rows.first[position * rows.stride] - own; }
};

// Hidden keys are read too, since a NaN among them reaches eager's result. Only a cache that `kHasPadding` is cut short.
template <class E, class M, int kFeatures, int kHeads, int kSplits, int kThreads, int kKeys, bool kHasPadding, bool kIsAligned>
struct fm_decode_attention {
  typedef typename E::Stored T;
  typedef fm_bias<M> Mask;
  typedef fm_softmax<fm_exp_for<E>> Softmax;
  typedef fm_strided<const T> Input;
  static constexpr int kVectors = 8 / E::kLanes, kWarps = kThreads / 32;
  static constexpr int kTeam = kFeatures > 128 ? 32 : kFeatures > 64 ? 16 : kFeatures > 32 ? 8 : kFeatures > 16 ? 4 : kFeatures / 8;
  static constexpr int kTeams = kThreads / kTeam, kRound = kTeams * kKeys, kScanned = 8;

  // A key with a mask below the first weighs nothing beside one with a mask above the second.
  // Masks close keys with -inf or with the lowest number of a type, which for float16 is only -65504.
  static constexpr float kClosed = -65000, kOpen = -1000;

  struct Eight {
    fm_words vectors[kVectors];
    __device__ float operator[](int l) const { return E::lane(vectors[l / E::kLanes], l % E::kLanes); }
  };

  // An `fm_weighted_sum` for every feature.
  struct Partial { float top, weight, features[kFeatures]; };

  FM_INLINE Eight load(const T* address, bool is_wanted) {
    Eight eight = {};
#pragma unroll
    for (int n = 0; n < kVectors; ++n) {
      if (is_wanted) eight.vectors[n] = fm_load_words<kIsAligned>(address + n * E::kLanes);
    }
    return eight;
  }

  FM_INLINE T result(const fm_weighted_sum& whole) { return E::narrow(whole.sum / whole.divisor()); }

  FM_INLINE void meet_cluster() {
    asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
  }

  FM_INLINE const Partial& of_other_block(int block, const Partial& own) {
    const Partial* remote;
    asm("mapa.u64 %0, %1, %2;" : "=l"(remote) : "l"(&own), "r"(block));
    return *remote;
  }

  FM_INLINE fm_weighted_sum feature_of(const Partial& partial, int feature) {
    return {partial.top, partial.weight, partial.features[feature]};
  }

  // Shortens `length` to the filled part of a cache, unless no key is clearly open.
  FM_INLINE void trim(Mask mask, i64& length) {
    __shared__ i64 of_warps[kWarps];
    i64 end = 0;
    bool has_open_key = false;
#pragma unroll 1
    for (i64 first = threadIdx.x; first < length; first += kScanned * kThreads) {
      typename Mask::Item items[kScanned];
#pragma unroll
      for (int n = 0; n < kScanned; ++n) items[n] = mask.load(min(first + n * kThreads, length - 1) * mask.items.stride);
#pragma unroll
      for (int n = 0; n < kScanned; ++n) {
        float item = mask.widen(items[n]);
        has_open_key |= item > kOpen;
        if (!(item < kClosed)) end = first + n * kThreads + 1;
      }
    }
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) end = max(end, __shfl_xor_sync(0xFFFFFFFF, end, distance));
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = end;
    if (!__syncthreads_or(has_open_key)) return;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) end = max(end, of_warps[warp]);
    length = min(length, end);
  }

  FM_INLINE void finish(const Partial (&of_warps)[kWarps][kHeads], fm_strided<T> out, bool is_alone) {
    __shared__ Partial of_block[kHeads];
    for (int n = threadIdx.x; n < kHeads * kFeatures; n += kThreads) {
      int head = n / kFeatures, feature = n % kFeatures;
      const fm_weighted_sum merged = Softmax::template merge<kWarps>([&](int warp) { return feature_of(of_warps[warp][head], feature); });
      if (is_alone) {
        out.first[head * out.stride + feature] = result(merged);
      } else {
        of_block[head].features[feature] = merged.sum;
        if (feature == 0) of_block[head].top = merged.top, of_block[head].weight = merged.weight;
      }
    }
    if constexpr (kSplits > 1) {
      if (is_alone) return;
      meet_cluster();
      for (int n = blockIdx.x % kSplits * kThreads + threadIdx.x; n < kHeads * kFeatures; n += kSplits * kThreads) {
        int head = n / kFeatures, feature = n % kFeatures;
        auto read = [&](int block) { return feature_of(of_other_block(block, of_block[head]), feature); };
        out.first[head * out.stride + feature] = result(Softmax::template merge<kSplits>(read));
      }
      meet_cluster();  // A block's shared memory goes with it.
    }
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
    if (kHasPadding && length > kRound) trim(mask, length);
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
    finish(of_warps, out, is_alone);
  }
};
