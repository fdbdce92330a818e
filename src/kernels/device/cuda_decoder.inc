// Packed weights on a GPU. Codes are decoded to the very vectors that an unpacked weight would have given.
#include "codegen/preludes/formats.inc"

#if __CUDA_ARCH__ >= 800
FM_INLINE u32 fm_multiply_add_pairs(u32 a, u32 b, u32 c) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// The compiler would spend an instruction on each constant.
FM_INLINE u32 fm_mask_and_set(u32 x, u32 mask, u32 set) {
  asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(x) : "r"(mask), "r"(set));
  return x;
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

  // Two weights at a time, and at the least cost if their order may be 0, 4, 1, 5, 2, 6, 3, 7.
  static constexpr bool kDecodesPairs = P::kElement == fm_offset_integer && fm_is_bf16<E> && __CUDA_ARCH__ >= 800;

  FM_INLINE fm_words in_cheapest_order(const fm_words& x) {
    if (!kDecodesPairs) return x;
    return {{__byte_perm(x.at[0], x.at[2], 0x5410), __byte_perm(x.at[0], x.at[2], 0x7632),
             __byte_perm(x.at[1], x.at[3], 0x5410), __byte_perm(x.at[1], x.at[3], 0x7632)}};
  }

  // The vector of weights that starts at a position among the codes.
  template <bool kIsInCheapestOrder = false>
  __device__ fm_words vector(const fm_words& codes, int first, u32 stored_scale, float factor) const {
    fm_words weights;
#if __CUDA_ARCH__ >= 800
    if constexpr (kDecodesPairs) {
      // The last bit of a bfloat16 128 is worth one.
      const u32 word = codes.at[first / 8], scales = __byte_perm(stored_scale, 0, 0x3232);
      const u32 offsets = P::zero(stored_scale) * 0x10001 | 0xC300C300;
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        const u32 raised = fm_mask_and_set(kIsInCheapestOrder ? word >> 4 * pair : __byte_perm(word, word >> 4, pair | (pair + 4) << 8), 0x000F000F, 0x43004300);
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
