// What both kernels for decoding share: finding the keys, and merging what the warps and the blocks of a cluster make of them.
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

template <class E, class M, int kFeatures, int kQueries, int kSplits, int kThreads>
struct fm_decode_parts {
  typedef typename E::Stored T;
  typedef fm_bias<M> Mask;
  typedef fm_softmax<fm_exp_for<E>> Softmax;
  static constexpr int kWarps = kThreads / 32, kScanned = 8;

  // A key with a mask below the first weighs nothing beside one with a mask above the second.
  // Masks close keys with -inf or with the lowest number of a type, which for float16 is only -65504.
  static constexpr float kClosed = -65000, kOpen = -1000;

  // An `fm_weighted_sum` for every feature.
  struct Partial { float top, weight, features[kFeatures]; };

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

  // That of the filled part of a cache, or else the whole if no key is clearly open. Other hidden keys are read too, since
  // a NaN among them reaches eager's result.
  FM_INLINE i64 filled_length(Mask mask, i64 length) {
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
    if (!__syncthreads_or(has_open_key)) return length;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) end = max(end, of_warps[warp]);
    return min(length, end);
  }

  // `out(query)` gives the row of its result.
  template <class Out>
  FM_INLINE void finish(const Partial (&of_warps)[kWarps][kQueries], Out out, bool is_alone) {
    __shared__ Partial of_block[kQueries];
    for (int n = threadIdx.x; n < kQueries * kFeatures; n += kThreads) {
      int query = n / kFeatures, feature = n % kFeatures;
      const fm_weighted_sum merged = Softmax::template merge<kWarps>([&](int warp) { return feature_of(of_warps[warp][query], feature); });
      if (is_alone) {
        out(query)[feature] = result(merged);
      } else {
        of_block[query].features[feature] = merged.sum;
        if (feature == 0) of_block[query].top = merged.top, of_block[query].weight = merged.weight;
      }
    }
    if constexpr (kSplits > 1) {
      if (is_alone) return;
      meet_cluster();
      for (int n = blockIdx.x % kSplits * kThreads + threadIdx.x; n < kQueries * kFeatures; n += kSplits * kThreads) {
        int query = n / kFeatures, feature = n % kFeatures;
        auto read = [&](int block) { return feature_of(of_other_block(block, of_block[query]), feature); };
        out(query)[feature] = result(Softmax::template merge<kSplits>(read));
      }
      meet_cluster();  // A block's shared memory goes with it.
    }
  }
};
