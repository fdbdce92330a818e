// Packed weights on a GPU. Codes are decoded to the very vectors that an unpacked weight would have given.

#if __CUDA_ARCH__ >= 800
FM_INLINE u32 fm_multiply_add_pairs(u32 a, u32 b, u32 c) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}
#endif

FM_INLINE u32 fm_word(fm_f32, const float* values) { return fm_bits(values[0]); }
FM_INLINE u32 fm_word(fm_bf16, const float* values) { return fm_pair_bf16(values[0], values[1]); }
FM_INLINE u32 fm_word(fm_f16, const float* values) { return fm_pack_f16(values[0]) | (u32)fm_pack_f16(values[1]) << 16; }

template <class E> constexpr bool fm_is_bf16 = false;
template <> constexpr bool fm_is_bf16<fm_bf16> = true;

// `kBytes` of codes, at a multiple of that many bytes from the start of a tensor.
template <int kBytes, bool kIsAligned>
FM_INLINE fm_words fm_load_codes(const u8* address) {
  if constexpr (kIsAligned && kBytes == 16) return fm_stream_words<true>((const u16*)address);
  fm_words words = {};
  constexpr int kUnit = !kIsAligned ? 1 : kBytes % 4 == 0 ? 4 : 2;
#pragma unroll
  for (int at = 0; at < kBytes; at += kUnit) {
    const u32 unit = kUnit == 4 ? *(const u32*)(address + at) : kUnit == 2 ? *(const u16*)(address + at) : address[at];
    words.at[at / 4] |= unit << at % 4 * 8;
  }
  return words;
}

// A whole warp decodes together, since its threads hold the table of 4-bit levels between them.
template <class E, class P>
struct fm_decoder {
  const float own_level = P::level(threadIdx.x % 16);

  __device__ float element(const fm_words& codes, int position, u32 stored_scale) const {
    const int word = position * P::kBits / 32, shift = position * P::kBits % 32;
    u32 code = codes.at[word] >> shift;
    if (shift + P::kBits > 32) code |= codes.at[word + 1] << (32 - shift);
    // The last bit of 2^23 is worth one.
    if constexpr (P::kElement == fm_integer) {
      return fm_float(__byte_perm(codes.at[word] ^ 0x80808080, 0x4B000000, 0x7650 | shift / 8)) - fm_float(0x4B000080);
    } else if constexpr (P::kElement == fm_offset_integer) {
      return fm_float((code & 15) | 0x4B000000) - fm_float(P::zero(stored_scale) | 0x4B000000);
    } else if constexpr (P::kBits == 4) {
      return __shfl_sync(0xFFFFFFFF, own_level, code, 16);
#if FM_CONVERTS_FP8
    } else if constexpr (P::kBits == 8 && P::kMantissa == 3) {
      u32 pair;
      const u16 both = codes.at[word] >> shift / 16 * 16;
      asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(both));
      return fm_unpack_f16((u16)(pair >> shift % 16 * 2));
#endif
    } else {
      // In a float's own fields only the bias is wrong, for subnormals too.
      constexpr u32 kFields = 0x80000000 | ((1u << (P::kBits - 1)) - 1) << (23 - P::kMantissa);
      return fm_float((u32)((i32)(code << (32 - P::kBits)) >> (8 - P::kExponent)) & kFields) * fm_power_of_two(127 - P::kBias);
    }
  }

  // The vector of weights that starts at a position among the codes.
  __device__ fm_words vector(const fm_words& codes, int first, u32 stored_scale, float factor) const {
    fm_words weights;
#if __CUDA_ARCH__ >= 800
    if constexpr (P::kElement == fm_offset_integer && fm_is_bf16<E>) {
      // Two at a time. The last bit of a bfloat16 128 is worth one.
      const u32 word = codes.at[first / 8], scales = __byte_perm(stored_scale, 0, 0x3232);
      const u32 offsets = P::zero(stored_scale) * 0x10001 | 0xC300C300;
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        const u32 raised = (__byte_perm(word, word >> 4, pair | (pair + 4) << 8) & 0x000F000F) | 0x43004300;
        weights.at[pair] = fm_multiply_add_pairs(fm_multiply_add_pairs(raised, 0x3F803F80, offsets), scales, 0x80008000);
      }
      return weights;
    }
#endif
    const float scale = P::scale(stored_scale, factor);
    float values[E::kLanes];
#pragma unroll
    for (int l = 0; l < E::kLanes; ++l) values[l] = element(codes, first + l, stored_scale) * scale;
#pragma unroll
    for (int word = 0; word < 4; ++word) weights.at[word] = fm_word(E{}, values + word * E::kLanes / 4);
    return weights;
  }
};

// A thread takes eight neighbouring elements in each turn. Those beyond the end repeat the last ones.
template <class E, class P, int kRows, int kThreads, int kElements, bool kIsAligned>
FM_INLINE void fm_unpack(const u8* codes, const typename P::Scale* scales, const i32* factor_bits, typename E::Stored* result) {
  constexpr int kTurns = kElements / 8, kPerRow = P::kPadded / 8;
  const fm_decoder<E, P> decoder;
  const float factor = fm_factor(factor_bits);
  i64 pieces[kTurns];
  fm_words held[kTurns];
  u32 held_scales[kTurns];
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const i64 piece = pieces[turn] = min(((i64)blockIdx.x * kTurns + turn) * kThreads + threadIdx.x, (i64)kRows * kPerRow - 1);
    held[turn] = fm_load_codes<P::kBits, kIsAligned>(codes + piece * P::kBits);
    held_scales[turn] = scales[piece / kPerRow * P::kRowScales + P::block_of(piece % kPerRow * 8)];
  }
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
#pragma unroll
    for (int first = 0; first < 8; first += E::kLanes) {
      const fm_words weights = decoder.vector(held[turn], first, held_scales[turn], factor);
      const i32 k = pieces[turn] % kPerRow * 8 + first;
      typename E::Stored* const stored = result + pieces[turn] / kPerRow * P::kDepth + k;
      if constexpr (P::kDepth % E::kLanes == 0) {
        if (k < P::kDepth) *(fm_words*)stored = weights;
      } else {
#pragma unroll
        for (int l = 0; l < E::kLanes; ++l) {
          if (k + l < P::kDepth) stored[l] = E::narrow(E::lane(weights, l));
        }
      }
    }
  }
}

template <class E, class P>
struct fm_packed_operands {
  const u8* codes;
  const typename P::Scale* scales;
  const i32* factor;
  const typename E::Stored* bias;
  i64 bias_row_stride, bias_column_stride;
  typename E::Stored* result;

  __device__ float bias_at(i32 row, i32 column) const {
    return bias == nullptr ? 0 : E::widen(bias[row * bias_row_stride + column * bias_column_stride]);
  }
};

// As fm_row_product, where a thread loads a chunk of codes for several vectors of weights.
template <class E, class P, int kRows, int kTile, int kCount, int kThreads, int kLoads, bool kIsAligned>
struct fm_packed_product {
  typedef typename E::Stored T;
  typedef fm_sums<kThreads / 32, kCount, kRows * kTile> Sums;
  static constexpr bool kUsesTensorCores = sizeof(T) == 2 && __CUDA_ARCH__ >= 800;
  static constexpr int kChunk = P::kBits == 4 ? 32 : 16, kScales = kChunk > P::kBlock ? kChunk / P::kBlock : 1;
  static constexpr int kSpan = kThreads / 8 * kChunk, kSteps = (P::kDepth + kSpan - 1) / kSpan;
  static constexpr int kWanted = kUsesTensorCores || kRows == 1 ? kLoads / kCount : 2;
  static constexpr int kAhead = kSteps < kWanted ? kSteps : kWanted;

  const i32 warp = threadIdx.x / 32, column = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4;
  const i32 offset = (warp * 4 + quarter) * kChunk;
  const fm_decoder<E, P> decoder;
  const u8* codes[kCount];
  const typename P::Scale* scales[kCount];
  const i32* factor_bits[kCount];
  float factors[kCount];
  fm_words held[kAhead][kCount];
  u32 held_scales[kAhead][kCount][kScales];

  __device__ fm_packed_product(const fm_packed_operands<E, P>* operands, i32 first_column, i32 columns) {
    const i64 own = min(first_column + column, columns - 1);
#pragma unroll
    for (int product = 0; product < kCount; ++product) {
      codes[product] = operands[product].codes + own * P::kRowBytes;
      scales[product] = operands[product].scales + own * P::kRowScales;
      factor_bits[product] = operands[product].factor;
    }
  }

  __device__ void prefetch(int most_bytes) const {
#pragma unroll
    for (int product = 0; product < kCount; ++product) {
      const int at = (warp * 4 + quarter) * 32;
      if (at < most_bytes / (kTile * kCount) && at < P::kRowBytes) fm_prefetch(codes[product] + at);
      if (at == 0) fm_prefetch(scales[product]);
    }
  }

  __device__ static bool has(i32 k, int step) { return P::kDepth % kSpan == 0 ? step < kSteps : k < P::kDepth; }

  __device__ void fetch(int step, int slot) {
    const i32 k = offset + step * kSpan;
#pragma unroll
    for (int product = 0; product < kCount; ++product) {
      const u8* const address = codes[product] + (u32)k / 8 * P::kBits;
      held[slot][product] = has(k, step) ? fm_load_codes<kChunk / 8 * P::kBits, kIsAligned>(address) : fm_words{};
#pragma unroll
      for (int n = 0; n < kScales; ++n) held_scales[slot][product][n] = has(k, step) ? scales[product][P::block_of(k) + n] : 0;
    }
  }

  __device__ void start() {
#pragma unroll
    for (int slot = 0; slot < kAhead; ++slot) fetch(slot, slot);
#pragma unroll
    for (int product = 0; product < kCount; ++product) factors[product] = fm_factor(factor_bits[product]);
  }

  // `add(k, is_inside, weights)` gets a vector of each weight. Beyond the depth they are finite, and mean nothing.
  template <class Add>
  __device__ void run(Add add) {
#pragma unroll 1
    for (int step = 0; step < kSteps; step += kAhead) {
#pragma unroll
      for (int slot = 0; slot < kAhead; ++slot) {
        if (kSteps % kAhead != 0 && step + slot >= kSteps) break;
#pragma unroll
        for (int first = 0; first < kChunk; first += E::kLanes) {
          fm_words weights[kCount];
#pragma unroll
          for (int product = 0; product < kCount; ++product) {
            const u32 scale = held_scales[slot][product][first * kScales / kChunk];
            weights[product] = decoder.vector(held[slot][product], first, scale, factors[product]);
          }
          const i32 k = offset + (step + slot) * kSpan + first;
          add(k, P::kDepth % kSpan == 0 || k < P::kDepth, weights);
        }
        if constexpr (kSteps > kAhead) fetch(step + kAhead + slot, slot);
      }
    }
  }

  template <bool kIsInputAligned>
  __device__ void multiply(const T* input, i64 stride, Sums& sums) {
    auto read_row = [&](i32 row, i32 k, bool is_inside) {
      return is_inside && row < kRows ? fm_load_words<kIsInputAligned>(input + row * stride + k) : fm_words{};
    };
    if constexpr (kUsesTensorCores) {
      float totals[kCount][4] = {};
      run([&](i32 k, bool is_inside, const fm_words* weights) {
        const fm_words low = read_row(column, k, is_inside), high = read_row(column + 8, k, kRows > 8 && is_inside);
#pragma unroll
        for (int product = 0; product < kCount; ++product) {
#pragma unroll
          for (int word = 0; word < 4; word += 2) fm_mma(E{}, totals[product], low.at + word, high.at + word, weights[product].at + word);
        }
      });
#pragma unroll
      for (int n = 0; n < kCount * 4; ++n) {
        const i32 row = column + n % 4 / 2 * 8;
        if (row < kRows) sums.of[warp][n / 4][row * kTile + 2 * quarter + n % 2] = totals[n / 4][n % 4];
      }
    } else {
      float totals[kCount * kRows] = {};
      run([&](i32 k, bool is_inside, const fm_words* weights) {
#pragma unroll
        for (int n = 0; n < kCount * kRows; ++n) {
          const fm_words x = read_row(n % kRows, k, is_inside);
#pragma unroll
          for (int l = 0; l < E::kLanes; ++l) totals[n] = fmaf(E::lane(x, l), E::lane(weights[n / kRows], l), totals[n]);
        }
      });
#pragma unroll
      for (int n = 0; n < kCount * kRows; ++n) {
        const float total = fm_sum_lanes<1, 4>(totals[n]);
        if (quarter == 0) sums.of[warp][n / kRows][n % kRows * kTile + column] = total;
      }
    }
  }
};
