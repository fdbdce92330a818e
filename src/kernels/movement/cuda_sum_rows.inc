// A warp's sum, over one slab of the width, of the summands at some positions of `order`.
template <class E, int kWidth, int kVectors, int kChunk, bool kIsAligned>
struct fm_row_sum {
  typedef typename E::Stored T;
  const T* summands;
  const i64* order;
  i32 slab;
  float totals[kVectors][E::kLanes] = {};

  template <class F>
  __device__ void for_each_vector(F visit) {
#pragma unroll
    for (int n = 0; n < kVectors; ++n) {
      const i32 column = ((slab * kVectors + n) * 32 + threadIdx.x % 32) * E::kLanes;
      if (kWidth % (kVectors * 32 * E::kLanes) == 0 || column < kWidth) visit(totals[n], column);
    }
  }

  __device__ void add(const T* row) {
    for_each_vector([&](float* total, i32 column) {
      const fm_words words = fm_load_words<kIsAligned>(row + column);
#pragma unroll
      for (int l = 0; l < E::kLanes; ++l) total[l] += E::lane(words, l);
    });
  }

  __device__ void add(i64 begin, i64 end) {
#pragma unroll 4
    for (i64 position = begin; position < end; ++position) add(summands + order[position] * kWidth);
  }

  template <class U, class F>
  __device__ void store(U* row, F narrow) {
    for_each_vector([&](float* total, i32 column) {
      fm_vector<U, E::kLanes, 16> vector;
#pragma unroll
      for (int l = 0; l < E::kLanes; ++l) vector.set(l, narrow(total[l]));
      *(decltype(vector)*)(row + column) = vector;
    });
  }

  __device__ void of_chunk(i64 chunk, const i32* sorted, float* sums) {
    if (sorted[chunk * kChunk] == sorted[chunk * kChunk + kChunk - 1]) add(chunk * kChunk, chunk * kChunk + kChunk);
    store(sums + chunk * kWidth, [](float total) { return total; });
  }

  __device__ void of_row(i64 row, const i64* starts, const float* chunk_sums, const T* addend, T* sums) {
    const i64 begin = starts[row], end = starts[row + 1];
    const i64 first_chunk = (begin + kChunk - 1) / kChunk, last_chunk = max(end / kChunk, first_chunk);
    if (addend != nullptr) add(addend + row * kWidth);
    add(begin, min(first_chunk * kChunk, end));
#pragma unroll 2
    for (i64 chunk = first_chunk; chunk < last_chunk; ++chunk) {
      for_each_vector([&](float* total, i32 column) {
        const auto vector = *(const fm_vector<float, E::kLanes, 16>*)(chunk_sums + chunk * kWidth + column);
#pragma unroll
        for (int l = 0; l < E::kLanes; ++l) total[l] += vector.get(l);
      });
    }
    add(last_chunk * kChunk, end);
    store(sums + row * kWidth, [](float total) { return E::narrow(total); });
  }
};
