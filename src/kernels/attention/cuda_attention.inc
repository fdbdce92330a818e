// Attention for one query position and `kHeads` heads that share their keys. A team of threads takes each key, with
// eight features for each thread, and keeps its own softmax relative to the highest score that it has seen.

template <class E, int kFeatures, int kHeads, int kSplits, int kThreads, int kKeys, bool kHasMask, bool kIsAligned>
struct fm_attention {
  typedef typename E::Stored T;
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

  // The weighted sum of some values, and the sum of their weights, which are exp(score - top).
  struct Partial { float top, weight, features[kFeatures]; };

  FM_INLINE float lowest() { return fm_float(0xFF800000); }

  FM_INLINE float relative(float score, float top) {
    float difference = score - (top == lowest() ? 0 : top);
    return sizeof(T) == 4 ? expf(difference) : __expf(difference);
  }

  FM_INLINE Eight load(const T* address, bool is_wanted) {
    Eight eight = {};
#pragma unroll
    for (int n = 0; n < kVectors; ++n) {
      if (is_wanted) eight.vectors[n] = fm_load_words<kIsAligned>(address + n * E::kLanes);
    }
    return eight;
  }

  struct Merged {
    float top, weight, feature;
    // With every key masked the result is zero, as in PyTorch.
    __device__ T result() const { return E::narrow(weight == 0 ? 0 : feature / weight); }
  };

  // `read(n, address)` gives a float of the nth partial result.
  template <int kParts, class Read>
  FM_INLINE Merged merge(const Partial& first, int feature, Read read) {
    Merged merged = {lowest(), 0, 0};
    float tops[kParts];
#pragma unroll
    for (int n = 0; n < kParts; ++n) merged.top = fmaxf(merged.top, tops[n] = read(n, &first.top));
#pragma unroll
    for (int n = 0; n < kParts; ++n) {
      float share = relative(tops[n], merged.top);
      merged.weight = fmaf(share, read(n, &first.weight), merged.weight);
      merged.feature = fmaf(share, read(n, &first.features[feature]), merged.feature);
    }
    return merged;
  }

  FM_INLINE void meet_cluster() {
    asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
  }

  FM_INLINE float read_from_block(int block, const float* address) {
    const float* remote;
    asm("mapa.u64 %0, %1, %2;" : "=l"(remote) : "l"(address), "r"(block));
    return *remote;
  }

  // Shortens `length` to the filled part of a cache. Gives false, and leaves it, if no key is clearly open.
  FM_INLINE bool trim(Input mask, i64& length) {
    __shared__ i64 of_warps[kWarps];
    i64 end = 0;
    bool has_open_key = false;
#pragma unroll 1
    for (i64 first = threadIdx.x; first < length; first += kScanned * kThreads) {
      T items[kScanned];
#pragma unroll
      for (int n = 0; n < kScanned; ++n) items[n] = mask.first[min(first + n * kThreads, length - 1) * mask.stride];
#pragma unroll
      for (int n = 0; n < kScanned; ++n) {
        float item = E::widen(items[n]);
        has_open_key |= item > kOpen;
        if (!(item < kClosed)) end = first + n * kThreads + 1;
      }
    }
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) end = max(end, __shfl_xor_sync(0xFFFFFFFF, end, distance));
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = end;
    if (!__syncthreads_or(has_open_key)) return false;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) end = max(end, of_warps[warp]);
    length = min(length, end);
    return true;
  }

  FM_INLINE void finish(const Partial (&of_warps)[kWarps][kHeads], fm_strided<T> out, bool is_alone) {
    __shared__ Partial of_block[kHeads];
    for (int n = threadIdx.x; n < kHeads * kFeatures; n += kThreads) {
      int head = n / kFeatures, feature = n % kFeatures;
      auto read = [](int warp, const float* address) { return address[warp * kHeads * (kFeatures + 2)]; };
      Merged merged = merge<kWarps>(of_warps[0][head], feature, read);
      if (is_alone) {
        out.first[head * out.stride + feature] = merged.result();
      } else {
        of_block[head].features[feature] = merged.feature;
        if (feature == 0) of_block[head].top = merged.top, of_block[head].weight = merged.weight;
      }
    }
    if constexpr (kSplits > 1) {
      if (is_alone) return;
      meet_cluster();
      for (int n = blockIdx.x % kSplits * kThreads + threadIdx.x; n < kHeads * kFeatures; n += kSplits * kThreads) {
        int head = n / kFeatures, feature = n % kFeatures;
        auto read = [](int block, const float* address) { return read_from_block(block, address); };
        out.first[head * out.stride + feature] = merge<kSplits>(of_block[head], feature, read).result();
      }
      meet_cluster();  // A block's shared memory goes with it.
    }
  }

  FM_INLINE void run(Input queries, Input keys, Input values, Input mask, fm_strided<T> out, i64 length, float scale) {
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
    float tops[kHeads], weights[kHeads] = {}, sums[kHeads][8] = {};
#pragma unroll
    for (int head = 0; head < kHeads; ++head) {
      query[head] = load(queries.first + head * queries.stride + feature, has_features);
      tops[head] = lowest();
    }
    const bool has_open_key = kHasMask && length > kRound && trim(mask, length);
    const bool is_alone = kSplits == 1 || length <= kRound;
    if (is_alone && start > 0) return;

    auto mask_at = [&](i64 key) { return key >= length ? lowest() : kHasMask ? E::widen(mask.first[key * mask.stride]) : 0; };
    float next_masks[kKeys];
#pragma unroll
    for (int n = 0; n < kKeys; ++n) next_masks[n] = mask_at(start + n * kTeams + team);

#pragma unroll 1
    for (i64 round = start; round < length; round += kSplits * kRound) {
      float masks[kKeys];
      bool has_work = false;
      Eight key[kKeys], value[kKeys];
#pragma unroll
      for (int n = 0; n < kKeys; ++n) {
        i64 position = round + n * kTeams + team;
        masks[n] = has_open_key && next_masks[n] < kClosed ? lowest() : next_masks[n];
        bool is_read = masks[n] != lowest();
        has_work |= is_read;
        key[n] = load(keys.first + position * keys.stride + feature, is_read && has_features);
        value[n] = load(values.first + position * values.stride + feature, is_read && has_features);
        next_masks[n] = mask_at(position + kSplits * kRound);
      }
      if (!__any_sync(0xFFFFFFFF, has_work)) continue;
#pragma unroll
      for (int head = 0; head < kHeads; ++head) {
        float scores[kKeys], top = tops[head];
#pragma unroll
        for (int n = 0; n < kKeys; ++n) {
          float product = 0;
#pragma unroll
          for (int l = 0; l < 8; ++l) product = fmaf(query[head][l], key[n][l], product);
          scores[n] = fmaf(fm_sum_lanes<1, kTeam>(product), scale, masks[n]);
          top = fmaxf(top, scores[n]);
        }
        float share = relative(tops[head], top);
        tops[head] = top;
        weights[head] *= share;
#pragma unroll
        for (int l = 0; l < 8; ++l) sums[head][l] *= share;
#pragma unroll
        for (int n = 0; n < kKeys; ++n) {
          float weight = relative(scores[n], top);
          weights[head] += weight;
#pragma unroll
          for (int l = 0; l < 8; ++l) sums[head][l] = fmaf(weight, value[n][l], sums[head][l]);
        }
      }
    }

    __shared__ Partial of_warps[kWarps][kHeads];
#pragma unroll
    for (int head = 0; head < kHeads; ++head) {
      Partial& partial = of_warps[threadIdx.x / 32][head];
      float top = fm_across_lanes<kTeam, 32>(tops[head], [](float x, float y) { return fmaxf(x, y); });
      float share = relative(tops[head], top);
      float weight = fm_sum_lanes<kTeam, 32>(weights[head] * share);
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
