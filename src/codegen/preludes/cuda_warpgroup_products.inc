// Matrix products on Hopper's warpgroup instructions. A block has two warpgroups, and makes `kRows` rows of 128 columns.
// The weight is the instruction's first operand, since only the second may be narrow. So the sums come out transposed.

extern __shared__ __align__(1024) u8 fm_tiles[];

constexpr int fm_tile_columns = 128, fm_tile_depth = 64, fm_tile_row_bytes = 128, fm_tile_threads = 256;

FM_INLINE u32 fm_tiles_address() { return (u32)__cvta_generic_to_shared(fm_tiles); }

// Where a row's sixteen bytes lie in a tile, by the hardware's 128-byte swizzle.
FM_INLINE u32 fm_swizzled(u32 row, u32 vector) { return row * fm_tile_row_bytes + (vector ^ row % 8) * 16; }

FM_INLINE u64 fm_describe_tile(u32 offset) {
  constexpr u64 kSwizzled = 1ull << 62, kEightRows = (u64)(8 * fm_tile_row_bytes / 16) << 32;
  return kSwizzled | kEightRows | ((fm_tiles_address() + offset) & 0x3FFFF) / 16;
}

template <bool kIsAligned, class T>
FM_INLINE void fm_request_words(u32 offset, const T* source) {
  if constexpr (kIsAligned) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(fm_tiles_address() + offset), "l"(source) : "memory");
  } else {
    *(fm_words*)(fm_tiles + offset) = fm_load_codes<16, false>((const u8*)source);
  }
}

// Tiles of a matrix that is stored as it is used. Rows beyond the last repeat it.
template <class E, int kRows, int kStages, bool kIsAligned>
struct fm_copied_tiles {
  static constexpr int kTileBytes = kRows * fm_tile_row_bytes, kBytes = kStages * kTileBytes;
  static constexpr int kLead = 0;  // The steps by which its requests are ahead of the input's.
  const typename E::Stored* sources[kRows / 32];
  const u32 offset;

  __device__ fm_copied_tiles(u32 offset, const typename E::Stored* matrix, i64 stride, i64 first, i64 rows) : offset(offset) {
#pragma unroll
    for (int n = 0; n < kRows / 32; ++n) sources[n] = matrix + min(first + n * 32 + threadIdx.x % 256 / 8, rows - 1) * stride + threadIdx.x % 8 * 8;
  }

  __device__ u32 tile(int step) const { return offset + (u32)step % kStages * kTileBytes; }

  __device__ void prefetch(int first_step, int end) const {
#pragma unroll
    for (int n = 0; n < kRows / 32; ++n) {
      if (!kIsAligned || threadIdx.x % 8 != 0) continue;
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(sources[n] + first_step * fm_tile_depth), "r"(min(end - first_step, 8) * fm_tile_row_bytes));
    }
  }

  __device__ void request(int step) const {
    const u32 target = tile(step) + fm_swizzled(threadIdx.x % 256 / 8, threadIdx.x % 8);
#pragma unroll
    for (int n = 0; n < kRows / 32; ++n) fm_request_words<kIsAligned>(target + n * 32 * fm_tile_row_bytes, sources[n] + step * fm_tile_depth);
  }
};

// Tiles of a packed weight. A warp copies the codes of sixteen rows, and each thread decodes half of one.
// The codes wait in shared memory, because the fence of each step would wait for a load into registers.
template <class E, class P, int kStages, bool kIsAligned>
struct fm_decoded_tiles {
  static constexpr int kTileBytes = fm_tile_columns * fm_tile_row_bytes, kLead = 1, kSlots = kStages - 1;
  static constexpr int kOwn = fm_tile_depth / 2, kOwnBytes = kOwn / 8 * P::kBits, kScales = kOwn > P::kBlock ? kOwn / P::kBlock : 1;
  static constexpr int kRowVectors = kOwnBytes / 8, kCopies = (kRowVectors + 1) / 2;
  static constexpr int kChunk = P::kBits == 4 ? 32 : 16, kChunkWords = kChunk * P::kBits / 32;
  const fm_decoder<E, P> decoder;
  const u32 offset;
  const u8* sources[kCopies];
  const typename P::Scale* scales;
  const i32* factor_bits;
  float factor;
  u32 held_scales[kScales], next_scales[kScales];

  __device__ fm_decoded_tiles(u32 offset, const fm_packed_operands<E, P>& operands, i64 first, i64 columns) : offset(offset) {
#pragma unroll
    for (int n = 0; n < kCopies; ++n) {
      const u32 vector = n * 32 + threadIdx.x % 32;
      sources[n] = operands.codes + min(first + threadIdx.x / 32 * 16 + vector / kRowVectors, columns - 1) * P::kRowBytes + vector % kRowVectors * 16;
    }
    scales = operands.scales + min(first + threadIdx.x / 2, columns - 1) * P::kRowScales;
    factor_bits = operands.factor;
  }

  __device__ u32 tile(int step) const { return offset + (u32)step % 3 * kTileBytes; }
  __device__ u32 slot(int step) const { return offset + 3 * kTileBytes + (u32)step % kSlots * fm_tile_threads * kOwnBytes; }

  __device__ void prefetch(int first_step, int end) const {
#pragma unroll
    for (int n = 0; n < kCopies; ++n) fm_prefetch(sources[n] + first_step * 2 * kOwnBytes);
    constexpr int kInSector = 32 / sizeof(*scales);
#pragma unroll 1
    for (int at = P::block_of(first_step * fm_tile_depth) + threadIdx.x % 2 * kInSector; at <= P::block_of(end * fm_tile_depth - 1); at += 2 * kInSector) {
      fm_prefetch(scales + at);
    }
  }

  __device__ void request(int step) const {
#pragma unroll
    for (int n = 0; n < kCopies; ++n) {
      const u32 vector = n * 32 + threadIdx.x % 32;
      if (vector < 16 * kRowVectors) fm_request_words<kIsAligned>(slot(step) + threadIdx.x / 32 * 32 * kOwnBytes + vector * 16, sources[n] + step * 2 * kOwnBytes);
    }
  }

  __device__ u32 scale(int step, int n) const { return scales[P::block_of(step * fm_tile_depth + threadIdx.x % 2 * kOwn) + n]; }

  __device__ void start(int step) {
    factor = fm_factor(factor_bits);
#pragma unroll
    for (int n = 0; n < kScales; ++n) next_scales[n] = scale(step, n);
  }

  // Moves on to the scales of the next step, and loads those of `step`, which follows it.
  __device__ void advance(int step) {
#pragma unroll
    for (int n = 0; n < kScales; ++n) {
      held_scales[n] = next_scales[n];
      if (P::kRowScales > 1) next_scales[n] = scale(step, n);
    }
  }

  struct alignas(kOwnBytes % 16 == 0 ? 16 : 8) Own { u32 at[kOwnBytes / 4]; };
  Own words;
  __device__ void read(int step) { words = *(const Own*)(fm_tiles + slot(step) + threadIdx.x * kOwnBytes); }

  __device__ void decode(int step) {
    if constexpr ((MODE & 16) && P::kBits == 4 && P::kElement != fm_offset_integer && kScales == 1) {
      const float scale = P::scale(held_scales[0], factor);
      u32 low[4], high[4];
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        float levels[4];
#pragma unroll
        for (int l = 0; l < 4; ++l) levels[l] = P::level(n * 4 + l) * scale;
        const u32 a = fm_word(E{}, levels), b = fm_word(E{}, levels + 2);
        low[n] = __byte_perm(a, b, 0x6420), high[n] = __byte_perm(a, b, 0x7531);
      }
      auto perm = [](u32 a, u32 b, u32 c) { u32 r; asm("prmt.b32 %0, %1, %2, %3;" : "=r"(r) : "r"(a), "r"(b), "r"(c)); return r; };
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const u32 places = words.at[word] & 0x77777777, sides = words.at[word] >> 1 & 0x44444444 | 0x32103210;
        fm_words weights;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const u32 place = places >> 16 * half, side = sides >> 16 * half;
          const u32 a = perm(perm(low[0], low[1], place), perm(low[2], low[3], place), side);
          const u32 b = perm(perm(high[0], high[1], place), perm(high[2], high[3], place), side);
          weights.at[2 * half] = __byte_perm(a, b, 0x5140), weights.at[2 * half + 1] = __byte_perm(a, b, 0x7362);
        }
        *(fm_words*)(fm_tiles + tile(step) + fm_swizzled(threadIdx.x / 2, threadIdx.x % 2 * 4 + word)) = weights;
      }
      return;
    }
#pragma unroll
    for (int k = 0; k < kOwn; k += 8) {
      fm_words codes;
#pragma unroll
      for (int word = 0; word < kChunkWords; ++word) codes.at[word] = words.at[k / kChunk * kChunkWords + word];
      const fm_words weights = decoder.vector(codes, k % kChunk, held_scales[k * kScales / kOwn], factor);
      *(fm_words*)(fm_tiles + tile(step) + fm_swizzled(threadIdx.x / 2, (threadIdx.x % 2 * kOwn + k) / 8)) = weights;
    }
  }
};

// The `kSplits` blocks of a cluster share the depth of one tile, and then its rows.
template <class Instruction, int kRows, int kDepth, int kSplits, int kStages>
struct fm_warpgroup_product {
  static constexpr int kSteps = kDepth / fm_tile_depth, kPitch = fm_tile_columns + 4;

  // A tile may be written again two barriers after its step.
  static constexpr int kAhead = kStages - 2;

  // Blocks that run together take this many tiles of rows, so that they find the input in the L2 cache.
  static constexpr u32 kBand = 2048 / kRows;

  const u32 rank = blockIdx.x % kSplits;
  const i32 first_step = rank * kSteps / kSplits, end = (rank + 1) * kSteps / kSplits;
  i64 first_row;
  i32 column_tile;

  __device__ fm_warpgroup_product(i64 rows, u32 column_tiles) {
    const u32 tile = blockIdx.x / kSplits, band = tile / (kBand * column_tiles), within = tile % (kBand * column_tiles);
    const u32 height = min(kBand, (u32)((rows + kRows - 1) / kRows) - band * kBand);
    first_row = (i64)(band * kBand + within % height) * kRows;
    column_tile = within / height;
  }

  template <class Weight>
  __device__ void prefetch(const Weight& weight) const {
    if (first_row == 0 && threadIdx.x < fm_tile_threads) weight.prefetch(first_step, end);
  }

  template <class Input, class Weight>
  __device__ void multiply(Input& input, Weight& weight) const {
    auto request = [&](int step) {
      if (!(MODE & 4) && step >= first_step && step < end) input.request(step);
      if (step + Weight::kLead < end) weight.request(step + Weight::kLead);
      asm volatile("cp.async.commit_group;" ::: "memory");
    };
    auto begin = [&] {
#pragma unroll
      for (int n = -Weight::kLead; n < kAhead; ++n) request(first_step + n);
      if constexpr (Weight::kLead > 0) {
        weight.start(first_step);
        weight.advance(min(first_step + 1, end - 1));
        asm volatile("cp.async.wait_group %0;" ::"n"(kAhead) : "memory");
        __syncwarp();
        weight.read(first_step);
        weight.decode(first_step);
      }
    };
    auto publish = [&] { asm volatile("cp.async.wait_group %0;\nfence.proxy.async.shared::cta;" ::"n"(kAhead - 1) : "memory"); };
    auto supply = [&](int step) {
      if constexpr (Weight::kLead > 0 && (MODE & 8)) weight.read(step + 1);
      if constexpr (Weight::kLead > 0) weight.advance(min(step + 2, end - 1));
      request(step + kAhead);
      if constexpr (Weight::kLead > 0 && !(MODE & 8)) weight.read(step + 1);
      if constexpr (Weight::kLead > 0) weight.decode(step + 1);
    };
    auto barrier = [] { asm volatile("bar.sync 0;" ::: "memory"); };
    const u32 thread = threadIdx.x % 256;
    auto issue = [&](int step, auto& sums) {
      const u64 left = fm_describe_tile(weight.tile(step) + thread / 128 * 64 * fm_tile_row_bytes);
      const u64 right = fm_describe_tile(input.tile(step));
      asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
      for (int k = 0; k < fm_tile_depth; k += 16) {
        Instruction::run(sums, left + k / 8, right + k / 8);
        if (MODE >= 2 && kRows == 256) Instruction::run(sums + 64, left + k / 8, right + k / 8 + 1024);
      }
      asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    };
    auto store = [&](auto& sums) {
      asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
      barrier();
      float* const own = (float*)fm_tiles + thread % 4 * 2 * kPitch + thread / 32 * 16 + thread % 32 / 4;
#pragma unroll
      for (int n = 0; n < kRows / 2; ++n) {
        asm volatile("" : "+f"(sums[n])::"memory");  // Keeps the reads after the wait.
        own[(n / 4 * 8 + n % 2) * kPitch + n % 4 / 2 * 8] = sums[n];
      }
    };
    const int group = __shfl_sync(0xFFFFFFFF, threadIdx.x / 128, 0);
#if MODE < 2
    begin();
    float sums[kRows / 2] = {};
    const bool is_late = MODE == 1 && group == 1;
#pragma unroll 1
    for (int step = first_step; step < end; ++step) {
      publish();
      barrier();
      if (is_late) supply(step);
      issue(step, sums);
      if (!is_late) supply(step);
      asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
    }
    store(sums);
#else
    if (group < 2) {
      if (kRows > 128) asm volatile("setmaxnreg.dec.sync.aligned.u32 80;");
      begin();
#pragma unroll 1
      for (int step = first_step; step < end; ++step) {
        publish();
        barrier();
        supply(step);
      }
      barrier();
    } else {
      if (kRows > 128) asm volatile("setmaxnreg.inc.sync.aligned.u32 176;");
      float sums[kRows / 2] = {};
      auto own = [&](int step) {
        if (!(MODE & 4)) return;
        if (step < end) input.request(step);
        asm volatile("cp.async.commit_group;" ::: "memory");
      };
#pragma unroll
      for (int n = 0; n < kAhead; ++n) own(first_step + n);
#pragma unroll 1
      for (int step = first_step; step < end; ++step) {
        if (MODE & 4) publish();
        barrier();
        if (MODE & 32) own(step + kAhead);
        issue(step, sums);
        if (!(MODE & 32)) own(step + kAhead);
        asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
      }
      store(sums);
    }
#endif
    synchronize();
  }

  __device__ static void synchronize() {
    if constexpr (kSplits == 1) __syncthreads();
    else asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
  }

  // A thread finishes four neighbouring columns, in one row of every eight.
  __device__ static i32 own_column() { return threadIdx.x % 32 * 4; }

  // Calls `finish(row, totals)` for each of them.
  template <class Finish>
  __device__ void for_each_row(i64 rows, Finish finish) const {
#pragma unroll 4
    for (int row = rank * (MODE < 2 ? 8 : 16) + threadIdx.x / 32; row < kRows && first_row + row < rows; row += (MODE < 2 ? 8 : 16) * kSplits) {
      const u32 address = fm_tiles_address() + (row * kPitch + own_column()) * 4;
      float totals[4] = {};
#pragma unroll
      for (int other = 0; other < kSplits; ++other) {
        float part[4];
        u32 mapped = address;
        if constexpr (kSplits > 1) asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(other));
        asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];" : "=f"(part[0]), "=f"(part[1]), "=f"(part[2]), "=f"(part[3]) : "r"(mapped));
#pragma unroll
        for (int l = 0; l < 4; ++l) totals[l] += part[l];
      }
      finish(first_row + row, totals);
    }
    // No block may end while another reads its sums.
    if constexpr (kSplits > 1) asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory");
  }
};
