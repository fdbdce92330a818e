// Packed weights for the matmuls of cuda_warpgroup.inc.
#include "kernels/device/cuda_decoder.inc"
#include "kernels/matmul/cuda_warpgroup.inc"

// The sixteen weights that 4-bit codes can mean under one scale, as tables of their low and high bytes.
// Shuffles would compete with the products for shared memory.
template <class E, class P>
struct fm_scaled_levels {
  u32 low[4], high[4];

  __device__ explicit fm_scaled_levels(float scale) {
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      float levels[4];
#pragma unroll
      for (int l = 0; l < 4; ++l) levels[l] = P::level(n * 4 + l) * scale;
      const u32 first = fm_word(E{}, levels), second = fm_word(E{}, levels + 2);
      low[n] = __byte_perm(first, second, 0x6420), high[n] = __byte_perm(first, second, 0x7531);
    }
  }

  // As __byte_perm, which spends an instruction on masking the selector.
  __device__ static u32 pick(u32 first, u32 second, u32 selector) {
    asm("prmt.b32 %0, %0, %1, %2;" : "+r"(first) : "r"(second), "r"(selector));
    return first;
  }

  __device__ fm_words look_up(u32 codes) const {
    const u32 places = codes & 0x77777777, sides = (codes >> 1 & 0x44444444) | 0x32103210;
    fm_words weights;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const u32 place = places >> 16 * half, side = sides >> 16 * half;
      auto find = [&](const u32* table) { return pick(pick(table[0], table[1], place), pick(table[2], table[3], place), side); };
      const u32 lows = find(low), highs = find(high);
      weights.at[2 * half] = __byte_perm(lows, highs, 0x5140), weights.at[2 * half + 1] = __byte_perm(lows, highs, 0x7362);
    }
    return weights;
  }
};

// Tiles of a packed weight. A warp copies the codes of sixteen rows, and each thread decodes half of one.
// The codes wait in shared memory, because the fence of each step would wait for a load into registers.
template <class E, class P, int kStages, bool kIsAligned>
struct fm_decoded_tiles {
  static constexpr int kTileBytes = fm_tile_columns * fm_line_bytes, kLead = 1, kSlots = kStages - 1;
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
  struct alignas(kOwnBytes % 16 == 0 ? 16 : 8) Own { u32 at[kOwnBytes / 4]; } words;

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
  __device__ u32 slot(int step) const { return offset + 3 * kTileBytes + (u32)step % kSlots * fm_loaders * kOwnBytes; }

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

  __device__ void read(int step) { words = *(const Own*)(fm_tiles + slot(step) + threadIdx.x * kOwnBytes); }

  __device__ void write(int step, int vector, const fm_words& weights) const {
    *(fm_words*)(fm_tiles + tile(step) + fm_swizzle(threadIdx.x / 2, threadIdx.x % 2 * kOwn / 8 + vector)) = weights;
  }

  __device__ void decode(int step) const {
    if constexpr (P::kBits == 4 && P::kElement != fm_offset_integer && kScales == 1) {
      const fm_scaled_levels<E, P> levels(P::scale(held_scales[0], factor));
#pragma unroll
      for (int word = 0; word < 4; ++word) write(step, word, levels.look_up(words.at[word]));
    } else {
#pragma unroll
      for (int k = 0; k < kOwn; k += 8) {
        fm_words codes;
#pragma unroll
        for (int word = 0; word < kChunkWords; ++word) codes.at[word] = words.at[k / kChunk * kChunkWords + word];
        write(step, k / 8, decoder.vector(codes, k % kChunk, held_scales[k * kScales / kOwn], factor));
      }
    }
  }
};
