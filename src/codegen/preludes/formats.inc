// Small number formats, on every device. The widths are constants, so the tests on them cost nothing.

FM_INLINE float fm_power_of_two(i32 exponent) { return fm_float((u32)(127 + exponent) << 23); }

FM_INLINE u8 fm_encode_float(float x, i32 exponent_bits, i32 mantissa_bits) {
  if (exponent_bits == 8) return (u8)(fm_bits(x) >> 23);
  const bool is_e4m3 = exponent_bits == 4, is_e5m2 = exponent_bits == 5;
#if FM_CONVERTS_FP8
  if (is_e4m3 || is_e5m2) {
    u16 pair;
    if (is_e4m3) asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(x));
    else asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(x));
    return (u8)pair;
  }
#endif
  const i32 bias = (1 << (exponent_bits - 1)) - 1, dropped = 23 - mantissa_bits, width = exponent_bits + mantissa_bits;
  const i32 largest = is_e4m3 ? 0x7E : is_e5m2 ? 0x7B : (1 << width) - 1;
  const u32 size = fm_bits(x) & 0x7FFFFFFF;
  const i32 normal = (i32)((size + (1u << (dropped - 1)) - 1 + (size >> dropped & 1)) >> dropped) - ((127 - bias) << mantissa_bits);
  // Adding a number whose last bit is worth the least subnormal makes the hardware round.
  const float shifter = fm_power_of_two(dropped + 1 - bias);
  const i32 subnormal = (i32)(fm_bits(fm_float(size) + shifter) - fm_bits(shifter));
  i32 code = fm_blend(size < fm_bits(fm_power_of_two(1 - bias)), subnormal, fm_minimum(normal, largest));
  if (width == 7) code = fm_blend(size > 0x7F800000, 0x7F, code);
  return (u8)(code | fm_bits(x) >> 31 << width);
}

FM_INLINE float fm_decode_float(u32 code, i32 exponent_bits, i32 mantissa_bits) {
  constexpr i32 kNan = 0x7FC00000;
  if (mantissa_bits == 23) return fm_float(code);
  if (exponent_bits == 8) return fm_float(fm_blend(code == 255, kNan, fm_maximum((i32)code << 23, 1 << 22)));
  const i32 bias = (1 << (exponent_bits - 1)) - 1, width = exponent_bits + mantissa_bits;
  const i32 size = code & ((1 << width) - 1);
  const i32 normal = (size << (23 - mantissa_bits)) + ((127 - bias) << 23);
  const i32 subnormal = fm_bits((float)size * fm_power_of_two(1 - bias - mantissa_bits));
  i32 bits = fm_blend(size < 1 << mantissa_bits, subnormal, normal);
  if (exponent_bits == 4) bits = fm_blend(size == 0x7F, kNan, bits);
  if (exponent_bits == 5) bits |= fm_blend(size >= 0x7C, 0x7F800000, 0);
  return fm_float(bits | (code >> width & 1) << 31);
}

enum { fm_integer, fm_offset_integer, fm_normal_float, fm_minifloat };
enum { fm_float32_scale, fm_power_of_two_scale, fm_two_level_scale };

template <int kScale> struct fm_stored_scale { typedef u8 Type; };
template <> struct fm_stored_scale<fm_float32_scale> { typedef i32 Type; };

FM_INLINE float fm_factor(const i32* bits) { return bits == nullptr ? 1.0f : fm_float(*bits); }

// A row's codes are a stream of bits, lowest first. Packed weights are finite, so no code is that of a NaN.
template <int kElementKind, int kCodeBits, int kMantissaBits, int kScaleKind, int kBlockLength, int kRowLength>
struct fm_packing {
  typedef typename fm_stored_scale<kScaleKind>::Type Scale;
  static constexpr int kElement = kElementKind, kBits = kCodeBits, kBlock = kBlockLength, kDepth = kRowLength;
  static constexpr int kMantissa = kMantissaBits, kExponent = kBits - 1 - kMantissa, kBias = (1 << (kExponent - 1)) - 1;
  static constexpr int kPadded = (kDepth + 31) / 32 * 32;
  static constexpr int kRowBytes = kPadded / 8 * kBits, kRowScales = (kPadded + kBlock - 1) / kBlock;

  FM_INLINE i32 block_of(i32 k) { return kRowScales == 1 ? 0 : (i32)((u32)k / kBlock); }

  // The word of an offset integer has a bfloat16 scale above, and the code for zero below.
  FM_INLINE float scale(u32 stored, float factor) {
    if (kScaleKind == fm_float32_scale) return fm_float(kElement == fm_offset_integer ? stored & 0xFFFF0000 : stored);
    return kScaleKind == fm_two_level_scale ? fm_decode_float(stored, 4, 3) * factor : fm_decode_float(stored, 8, 0);
  }
  FM_INLINE u32 zero(u32 stored) { return kElement == fm_offset_integer ? stored & 15 : 0; }

  // What a 4-bit code stands for.
  FM_INLINE float level(i32 code) {
    static constexpr float kNormalLevels[16] = {
        -1.0f, -0.6961928009986877f, -0.5250730514526367f, -0.39491748809814453f,
        -0.28444138169288635f, -0.18477343022823334f, -0.09105003625154495f, 0.0f,
        0.07958029955625534f, 0.16093020141124725f, 0.24611230194568634f, 0.33791524171829224f,
        0.44070982933044434f, 0.5626170039176941f, 0.7229568362236023f, 1.0f};
    if (kElement == fm_normal_float) return kNormalLevels[code];
    return kElement == fm_minifloat ? fm_decode_float(code, 2, 1) : (float)code;
  }
};
